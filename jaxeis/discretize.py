"""Turn a low-dimensional continuous game into a finite one.

The finite game's states are the nodes of a lattice. Each is simulated with stratified draws, and
a successor is shared among the nodes around it by its interpolation weights. So one backup of the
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
from .backup import Branches, best_value, one_step, safe_action
from .batch import BLOCK
from .core import Game, State, overrides
from .functions import Value
from .iterate import solve_table
from .lattice import Lattice, Surface, view
from .region import Region, survey
from .seeds import Seed, split
from .table import Table
from .tabular import TabularGame

DRAWS = 8  # draws are made in runs of this many, so that any width compiles once
MAX_EXACT = 64  # `Choice` noise with more outcomes is sampled
OVERHANG = 0.5  # cells: the true ends of a region lie a little past the states seen in it


@dataclasses.dataclass(frozen=True)
class Discretization:
    """A finite game that stands for a continuous one.

    Attributes:
        original: The continuous game.
        states: The original's state [S] that each finite state stands for. One more finite
            state, the last, is the ending.
        transitions: Simulator calls spent.
    """

    original: Game
    lattice: Lattice
    states: State
    alias: np.ndarray  # the finite state of each node
    table: Any  # a `Table`, once simulated
    transitions: int

    @property
    def game(self) -> TabularGame:
        """The finite game."""
        return TabularGame.of(self.table, self.original.discount)

    def value(self, values: Any = None) -> Value:
        """The original's value, interpolated from `values` [S + 1]. Default: the optimal ones."""
        if values is None:
            values = solve_table(self.table, float(self.original.discount), 1e-7, 10_000).values
        table = jnp.asarray(np.asarray(values)[self.alias, None].astype(jnp.result_type(float)))
        return Value(self.original, Surface(self.lattice, table, overhang=OVERHANG))

    def read(self, values: np.ndarray, states: State) -> np.ndarray:
        """`self.value(values)(states)` on the host, with no compilation for a new size."""
        locate = functools.partial(_locate, self.original, self.lattice)
        nodes, shares = batch.map_on_host(locate, states, BLOCK)[-1]
        return (values[self.alias[nodes]] * shares).sum(1)

    def residual(self, key: Array, values: np.ndarray, states: State, width: int) -> np.ndarray:
        """TV - V at live states [N] of the original, from fresh draws."""
        rows, rewards, legal, maximizer = _rows(key, self, states, width)
        q = one_step(rewards, float(self.original.discount), (rows @ values).reshape(legal.shape))
        return best_value(q, legal, maximizer) - self.read(values, states)


def discretize(key: Array, game: Game, cells: int = 64, width: int = 128) -> Discretization:
    """A finite game on a lattice over the features of the states that the game visits.

    Args:
        cells: Cells along each continuous axis, for each player. Integers get a node each.
        width: Draws for each state and action. `Choice` noise is summed exactly.
    """
    if cells < 1 or width < 1:
        raise ValueError(f"cells and width must be positive, not {cells} and {width}.")
    first, second = split(key, 2)
    region = survey(first, game)
    finite = place(game, region, cells)
    finite = simulate(second, finite, width)
    return dataclasses.replace(finite, transitions=finite.transitions + region.transitions)


def place(game: Game, region: Region, cells: int) -> Discretization:
    """The lattice and its states, not yet simulated.

    A node that is no live state of its own player takes the nearest one that is. Otherwise an
    ending, or the other player's values, would blur into the states around it.
    """
    lattice = region.lattice(cells)
    locate = functools.partial(_locate, game, lattice)
    states, aliases, count = [], [], 0
    for side, shape in enumerate(region.shape(cells)):
        if not (region.side == side).any():
            aliases.append(np.full(shape.prod(), -1))
            continue
        axes = [lattice.axis(side, axis) for axis in range(len(shape))]
        wanted = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))
        grid = np.indices(shape).reshape(len(shape), -1).T
        if overrides(game, "features"):
            seen = batch.take(region.states, region.side == side)
            at = np.clip(np.rint(batch.map_on_host(locate, seen, BLOCK)[1]), 0, shape - 1)
            owner = np.full(shape, -1)
            owner[tuple(at.astype(int).T)] = np.arange(len(at))
            guesses = batch.take(seen, owner.ravel()[_nearest(owner >= 0)])
            scale = np.array([max(np.ptp(axis), 1e-30) / len(axis) for axis in axes])
            project = functools.partial(_project, game, scale)
            nodes = batch.map_on_host(project, (guesses, wanted), BLOCK)
        else:
            nodes = rules.unflatten(game, wanted)
        actual, position, live, _ = batch.map_on_host(locate, nodes, BLOCK)
        valid = live & (actual == side) & (abs(position - grid).max(1) <= 1)
        if not valid.any():
            valid[0] = True
            first = (region.side == side).argmax()
            nodes = batch.take(region.states, np.full(len(valid), first))
        aliases.append(count + (np.cumsum(valid) - 1)[_nearest(valid.reshape(shape))])
        states.append(batch.take(nodes, valid))
        count += valid.sum()
    alias = np.concatenate(aliases) % (count + 1)
    return Discretization(game, lattice, batch.concatenate(states), alias, None, 0)


def _nearest(marked: np.ndarray) -> np.ndarray:
    """For each node, the flat index of the nearest marked one."""
    if marked.all():
        return np.arange(marked.size)
    from scipy.ndimage import distance_transform_edt

    where = distance_transform_edt(~marked, return_distances=False, return_indices=True)
    return np.ravel_multi_index(tuple(where), marked.shape).ravel()


@batch.brief
def _project(game: Game, scale: Array, items: Any) -> State:
    """From guesses [N], the states whose features are closest to the wanted ones [N, D]."""

    def one(guess: State, wanted: Array) -> State:
        leaves, structure = jax.tree.flatten(guess)
        free = [k for k, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]

        def state(values: dict[int, Array]) -> State:
            return jax.tree.unflatten(structure, [values.get(k, x) for k, x in enumerate(leaves)])

        def descend(_: int, values: dict[int, Array]) -> dict[int, Array]:
            # Gauss-Newton, one leaf at a time, with the step length that is best to first order.
            for k in free:
                miss, pull = jax.linearize(
                    lambda x, k=k, values=values: (
                        (rules.features(game, state(values | {k: x})) - wanted) / scale
                    ),
                    values[k],
                )
                (slope,) = jax.linear_transpose(pull, values[k])(miss)
                length = (slope**2).sum() / jnp.maximum((pull(slope) ** 2).sum(), 1e-30)
                values = values | {k: values[k] - length.astype(slope.dtype) * slope}
            return values

        return state(jax.lax.fori_loop(0, 12, descend, {k: leaves[k] for k in free}))

    return jax.vmap(one)(*items)


@batch.brief
def _locate(game: Game, lattice: Lattice, states: State) -> Any:
    def one(state: State) -> Any:
        side, x, _ = view(game, state)
        live = ~rules.terminal(game, state) & rules.legal(game, state).any()
        return side, lattice.position(side, x), live, lattice.stencil(side, x, OVERHANG)

    return jax.vmap(one)(states)


def exact_outcomes(game: Game) -> int | None:
    """The number of outcomes, if they are few enough to sum."""
    branches = Branches.of(game, MAX_EXACT)
    return branches.count if branches.exact else None


def _layout(game: Game, width: int) -> tuple[int, int, int]:
    """The draws in a run, the runs for each state, and the runs simulated at once."""
    outcomes = exact_outcomes(game)
    draws, runs = outcomes or DRAWS, 1 if outcomes else -(-width // DRAWS)
    return draws, runs, max(1, 4 * BLOCK // (draws * game.num_actions))


def cost(game: Game, states: int, width: int) -> int:
    """Simulator calls for this many states, the padding of blocks included."""
    draws, runs, block = _layout(game, width)
    return -(-states * runs // block) * block * draws * game.num_actions


@batch.brief
def _simulate(key: Array, game: Game, lattice: Lattice, width: Array, items: Any) -> Any:
    outcomes = exact_outcomes(game)
    branches = Branches(outcomes, True) if outcomes else Branches(width, False)

    def branch(state: State, action: Array, draw: Any) -> Any:
        after = branches.follow(game, state, safe_action(game, state, action), draw)
        side, x, _ = view(game, after.state)
        nodes, shares = lattice.stencil(side, x)
        shares = jnp.where(after.ended, jnp.arange(len(nodes)) == 0, shares)
        reward = after.weight * after.reward
        return jnp.where(after.ended, -1, nodes), after.weight * shares, reward

    def run(state: State, position: Array, run: Array) -> Any:
        indices = run * DRAWS + jnp.arange(outcomes or DRAWS, dtype=jnp.int32)
        seed = Seed.of(key).child(position)
        draws = jax.vmap(functools.partial(branches.draw, game, seed))(indices)
        every = jax.vmap(jax.vmap(branch, (None, None, 0)), (None, 0, None))
        nodes, shares, rewards = every(state, jnp.arange(game.num_actions, dtype=jnp.int32), draws)
        return nodes, shares, rewards.sum(1), rules.legal(game, state), rules.maximizer(game, state)

    return jax.vmap(run)(*items)


def _rows(key: Array, finite: Discretization, states: State, width: int) -> tuple[Any, ...]:
    """Transitions [A * N, S + 1], rewards and legality [A, N], and movers [N], of states [N]."""
    game, total, sink = finite.original, batch.size(states), batch.size(finite.states)
    draws, runs, block = _layout(game, width)
    kernel = functools.partial(_simulate, key, game, finite.lattice, np.int32(draws * runs))
    alias = np.append(finite.alias, sink).astype(np.int32)
    # Whole blocks, merged a few at a time to bound the memory.
    stride = block // np.gcd(block, runs) * max(1, 32 * np.gcd(block, runs) // runs)
    matrices, rest = [], []
    for start in range(0, total, stride):
        positions = np.arange(start, min(start + stride, total), dtype=np.int32)
        count, repeated = len(positions), positions.repeat(runs)
        items = (
            batch.take(states, repeated),
            repeated,
            np.tile(np.arange(runs, dtype=np.int32), count),
        )
        results = batch.reshape(batch.map_on_host(kernel, items, block), 1, (count, runs))
        nodes, shares, rewards, legal, maximizer = results
        starts = np.arange(count + 1) * nodes[0, :, 0].size
        parts = []
        for a in range(game.num_actions):
            entries = shares[:, :, a].astype(float).ravel(), alias[nodes[:, :, a]].ravel(), starts
            parts.append(_merged(sparse.csr_array(entries, (count, sink + 1))))
        matrices.append(parts)
        rest.append((rewards.sum(1, dtype=float), legal[:, 0], maximizer[:, 0]))
    rewards, legal, maximizer = batch.concatenate(rest)
    by_action = [part for parts in zip(*matrices, strict=True) for part in parts]
    return sparse.vstack(by_action, "csr"), rewards.T, legal.T, maximizer


def _merged(matrix: Any) -> Any:
    """Duplicates summed. A product does that in linear time, where `sum_duplicates` sorts."""
    return sparse.eye_array(matrix.shape[0], format="csr") @ matrix


def simulate(key: Array, finite: Discretization, width: int) -> Discretization:
    """Fill in the table of a placed lattice."""
    rows, rewards, legal, maximizer = _rows(key, finite, finite.states, width)
    actions, count = legal.shape
    lengths = np.pad(np.diff(rows.indptr).reshape(actions, count), ((0, 0), (0, 1)))
    entries = rows.data, rows.indices, np.concatenate([[0], lengths.cumsum()])
    table = Table.checked(
        sparse.csr_array(entries, (lengths.size, count + 1)),
        np.pad(rewards, ((0, 0), (0, 1))),
        np.pad(legal, ((0, 0), (0, 1))),
        np.append(maximizer, True),
        np.arange(count + 1) == count,
        float(np.finfo(jnp.result_type(float)).eps) / 2,
        functools.partial(rules.show_state, finite.states),
    )
    return dataclasses.replace(finite, table=table, transitions=cost(finite.original, count, width))
