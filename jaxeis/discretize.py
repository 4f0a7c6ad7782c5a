"""Turn a low-dimensional continuous game into a finite one.

The finite game's states are the nodes of a grid. Each is simulated with weighted draws, and a
successor is shared among the nodes around it by its interpolation weights. So one backup of the
finite game is one EIS iteration, with a depth-1 search at the nodes and an interpolating grid.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from . import batch, rules
from .audit import FULL, Effort
from .backup import WORST, safe_action, select
from .core import Game, State
from .freeze import freeze
from .functions import Value
from .iterate import Solved, solve_table
from .lattice import Knots, Surface, view
from .measure import RUN, run_length
from .place import Placement, place
from .quadrature import Quadrature, exact_outcomes
from .region import lattice
from .regress import MAX_DIMENSIONS
from .reveal import explore
from .screen import likely_box, with_margin
from .seeds import Seed
from .table import MalformedGame, Table
from .tabular import TabularGame

MAX_KNOTS = 2**14  # on one axis
OVERHANG = 0.5  # cells: the true ends of a region lie a little past the states seen in it
CALLS_AT_ONCE, BLOCKS_AT_ONCE = 2**14, 32  # simulated together; and merged, to bound the memory


@dataclasses.dataclass(frozen=True)
class Discretization:
    """A finite game that stands for a continuous one.

    Attributes:
        original: The continuous game.
        noise: [A, S], about how far the draws may have put each action's value off.
        transitions: Simulator calls spent.
    """

    original: Game
    placement: Placement
    table: Table
    noise: np.ndarray
    transitions: int
    covered: Any = None

    @property
    def states(self) -> State:
        """The original's state [S] that each finite state stands for. One more finite state, the
        last, is the ending."""
        return self.placement.states

    @property
    def game(self) -> TabularGame:
        """The finite game."""
        return TabularGame.of(self.table, self.original.discount)

    def solve(self, tolerance: float, start: np.ndarray | None = None) -> Solved:
        """The finite game's solution, from the values `start` [S + 1]."""
        solved = solve_table(self.table, float(self.original.discount), tolerance, 2000, start)
        if solved.interrupted:
            raise KeyboardInterrupt
        return solved

    def value(self, values: Any = None) -> Value:
        """The original's value, interpolated from `values` [S + 1]. Default: the optimal ones."""
        if values is None:
            values = self.solve(1e-7).values
        at_nodes = np.asarray(values)[self.placement.alias(), None]
        return Value(self.original, surface(lattice(self.placement.axes), at_nodes), self.covered)


def surface(knots: Knots, table: np.ndarray, capacity: int | None = None) -> Surface:
    """Interpolates a table [N, K] over the nodes, in an array with room for `capacity`."""
    padded = np.zeros((capacity or len(table), table.shape[1]), jnp.result_type(float))
    padded[: len(table)] = table
    return Surface(knots, jax.device_put(padded), overhang=OVERHANG)


def discretize(key: Array, game: Game, cells: int = 64, width: int = 128) -> Discretization:
    """A finite game on a grid over the features of the states that the game visits.

    Args:
        cells: Cells along each continuous axis, for each player. Integers get a node each.
        width: Draws for each state and action. `Choice` noise is summed exactly.
    """
    if cells < 1 or width < 1:
        raise ValueError(f"cells and width must be positive, not {cells} and {width}.")
    seed, original = Seed.of(key, np), freeze(game)
    game, region, calls = explore(seed, original, Effort.of(original, FULL))
    if region is None:
        raise ValueError(
            f"A grid takes up to {MAX_DIMENSIONS} features, without mover_view; "
            f"{type(original).__name__} has {rules.num_features(game)}."
        )
    finite = simulate(seed.child(2), game, place(game, region, region.axes(cells)), width)
    covered = with_margin(np, likely_box(np, region.seen))
    total = finite.transitions + calls
    return dataclasses.replace(finite, transitions=total, covered=covered)


def _layout(game: Game, width: int) -> tuple[int, int, int]:
    """The runs for each state, the runs simulated at once, and the states merged at once."""
    runs = 1 if exact_outcomes(game) else 2 * -(-width // (2 * RUN))
    block = max(1, CALLS_AT_ONCE // (run_length(game) * game.num_actions))
    return runs, block, max(1, BLOCKS_AT_ONCE * block // runs)


def cost(game: Game, states: int, width: int) -> int:
    """Simulator calls for this many states, the padding of blocks included."""
    runs, block, together = _layout(game, width)
    blocks = states // together * -(-together * runs // block) - (
        -(states % together) * runs // block
    )
    return blocks * block * run_length(game) * game.num_actions


@batch.brief
def _simulate(game: Game, knots: Knots, runs: Array, items: Any) -> Any:
    """For N (state, seed, run): nodes and shares [N, A, M, 2**D], -1 being the ending; rewards and
    legality [N, A]; and movers [N]."""
    rule = Quadrature.of(game, RUN * runs)

    def branch(state: State, action: Array, draw: Any) -> Any:
        after = rule.follow(game, state, safe_action(game, state, action), draw)
        return view(game, after.state)[:2], after.ended, after.weight, after.weight * after.reward

    def run(state: State, seed: Seed, run: Array) -> Any:
        indices = jnp.arange(run_length(game), dtype=jnp.int32) * runs + run
        draws = jax.vmap(functools.partial(rule.draw, game, seed))(indices)
        every = jax.vmap(jax.vmap(branch, (None, None, 0)), (None, 0, None))
        found = every(state, jnp.arange(game.num_actions, dtype=jnp.int32), draws)
        return *found, rules.legal(game, state), rules.maximizer(game, state)

    seen, ended, weights, rewards, legal, maximizer = jax.vmap(run)(*items)
    # One `vmap`, as each more would trace the search among the knots again.
    stencils = jax.vmap(knots.stencil)(*batch.reshape(seen, 3, (ended.size,)))
    nodes, shares = batch.reshape(stencils, 1, ended.shape)
    shares = select(ended, jnp.zeros_like(shares).at[..., 0].set(1), shares) * weights[..., None]
    return jnp.where(ended[..., None], -1, nodes), shares, rewards.sum(2), legal, maximizer


def _rows(
    seed: Seed, game: Game, placement: Placement, width: int, guess: np.ndarray
) -> tuple[Any, ...]:
    """Transitions [A * S, S + 1]; and rewards, noise and legality [S, A], and movers [S]."""
    total, (runs, block, together) = batch.size(placement.states), _layout(game, width)
    capacity = max(MAX_KNOTS, *(len(knots) for side in placement.axes for knots in side)) + 1
    kernel = functools.partial(_simulate, game, lattice(placement.axes, capacity), np.int32(runs))
    alias = np.append(placement.alias(), total).astype(np.int32)
    later = np.append(float(game.discount) * guess, 0).astype(jnp.result_type(float))
    matrices, rest = [], []
    for start in range(0, total, together):
        rows = np.arange(start, min(start + together, total), dtype=np.int32)
        items = batch.take(
            (batch.take(placement.states, rows), seed.child(rows)),
            np.arange(len(rows)).repeat(runs),
        )
        items = *items, np.tile(np.arange(runs, dtype=np.int32), len(rows))
        results = batch.reshape(batch.map_on_host(kernel, items, block), 1, (len(rows), runs))
        nodes, shares, rewards, legal, maximizer = results
        starts, parts = np.arange(len(rows) + 1) * nodes[0, :, 0].size, []
        for a in range(game.num_actions):
            entries = shares[:, :, a].astype(float).ravel(), alias[nodes[:, :, a]].ravel(), starts
            parts.append(_merged(sparse.csr_array(entries, (len(rows), total + 1))))
        matrices.append(parts)
        weights = np.einsum("srajk->sra", shares)
        mean = rewards.sum(1, dtype=float) / weights.sum(1, dtype=float)
        noise = np.zeros_like(mean)
        if runs > 1:  # every other run makes a lattice of half the draws
            returns = rewards + np.einsum("srajk,srajk->sra", shares, later[nodes])
            halves = [
                x.reshape(len(rows), -1, 2, x.shape[2]).sum(1, dtype=float)
                for x in (returns, weights)
            ]
            noise = abs(np.diff(np.divide(*halves), axis=1)[:, 0]) / 2
        rest.append((mean, noise, legal[:, 0], maximizer[:, 0]))
    by_action = [part for parts in zip(*matrices, strict=True) for part in parts]
    matrix = sparse.vstack(by_action, "csr")
    matrix.data /= np.repeat(matrix @ np.ones(total + 1), np.diff(matrix.indptr))
    return matrix, *batch.concatenate(rest)


def _merged(matrix: Any) -> Any:
    """Duplicates summed. A product does that in linear time, where `sum_duplicates` sorts."""
    return sparse.eye_array(matrix.shape[0], format="csr") @ matrix


def simulate(
    seed: Seed, game: Game, placement: Placement, width: int, guess: np.ndarray | None = None
) -> Discretization:
    """The finite game of placed states. `guess` [N] is a rough value at each node."""
    guess = np.zeros(len(placement.valid)) if guess is None else guess
    with np.errstate(all="ignore"):
        rows, rewards, noise, legal, maximizer = _rows(seed, game, placement, width, guess)
        sums = (rows @ np.ones(rows.shape[1])).reshape(legal.T.shape).T
    # A corner of the grid may be no state that play can reach. If it is one, the audit will say.
    sound = ((abs(rewards + sums) < WORST**0.5) | ~legal).all(1) & legal.any(1)
    calls = cost(game, len(sound), width)
    if not sound.any():
        state = rules.show_state(placement.states, 0)
        raise MalformedGame(f"In state {state}, no action is legal or step is not finite.")
    if not sound.all():
        before, placement = placement, placement.keeping(sound)
        columns = np.append(placement.alias()[before.valid], sound.sum())
        rows = rows[np.flatnonzero(np.tile(sound, game.num_actions))]
        entries = rows.data, columns[rows.indices], rows.indptr
        rows = sparse.csr_array(entries, (rows.shape[0], sound.sum() + 1))
        rewards, noise, legal, maximizer = batch.take((rewards, noise, legal, maximizer), sound)
    count, actions = legal.shape
    lengths = np.pad(np.diff(rows.indptr).reshape(actions, count), ((0, 0), (0, 1)))
    entries = rows.data, rows.indices, np.concatenate([[0], lengths.cumsum()])
    table = Table.checked(
        sparse.csr_array(entries, (lengths.size, count + 1)),
        np.pad(rewards.T, ((0, 0), (0, 1))),
        np.pad(legal.T, ((0, 0), (0, 1))),
        np.append(maximizer, True),
        np.arange(count + 1) == count,
        float(np.finfo(jnp.result_type(float)).eps) / 2,
        functools.partial(rules.show_state, placement.states),
    )
    return Discretization(game, placement, table, np.where(legal, noise, 0).T, calls)
