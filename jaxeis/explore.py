"""Explorers: which states each iteration learns from."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from . import backup, batch, rules
from .core import Game, State, overrides
from .lattice import view
from .regress import Grid
from .seeds import Seed, pick
from .struct import Struct, check_count, check_range

Logits = Callable[[State], Array]


class Explored(NamedTuple):
    """States [N], the explorer's memory, the simulator calls spent, and figures for the history."""

    states: State
    memory: Any = None
    transitions: int = 0
    info: dict[str, Array] = {}


class Explorer(Protocol):
    def init(self, key: Array, game: Game) -> Explored:
        """Pilot states, from which a regressor takes its bounds or scales, and the first memory."""

    def __call__(self, key: Array, game: Game, memory: Any, logits: Logits) -> Explored:
        """One iteration's states. `logits` is the current policy at one state."""


def only_live(game: Game, states: State) -> State:
    """States [N] with the live ones repeated in place of the terminal ones."""
    if not overrides(game, "terminal"):
        return states
    live = ~jax.vmap(lambda state: rules.terminal(game, state))(states)
    (order,) = jnp.nonzero(live, size=len(live))
    return batch.take(states, order[jnp.arange(len(live)) % jnp.maximum(live.sum(), 1)])


class UniformStates(Struct):
    """`queries` fresh draws from the game's `sample_state` in each iteration."""

    queries: int = 2048

    def _validate(self) -> None:
        check_count(self, "queries")

    def init(self, key: Array, game: Game) -> Explored:
        return Explored(only_live(game, rules.sample(key, game, max(4096, self.queries))))

    def __call__(self, key: Array, game: Game, memory: None, logits: Logits) -> Explored:
        return Explored(rules.sample(key, game, self.queries))


class CellCover(Struct):
    """`per_cell` states in every cell of a grid: the paper's (h, K)-representative set.

    It draws `oversample` times the states it needs, and keeps the first in each cell. The
    history's `coverage` is the share of cells that were filled; spare draws fill the gaps.
    """

    cells: int | tuple[int, ...] = 32
    per_cell: int = 16
    oversample: int = 8

    def __post_init__(self) -> None:
        vars(self)["cells"] = Grid(self.cells).cells

    def _validate(self) -> None:
        check_count(self, "per_cell", "oversample")

    def init(self, key: Array, game: Game) -> Explored:
        pilot = UniformStates().init(key, game).states
        return Explored(pilot, Grid(self.cells, interpolate=False).lattice(game, pilot))

    def __call__(self, key: Array, game: Game, memory: Any, logits: Logits) -> Explored:
        cells = len(memory.low) * math.prod(Grid(self.cells)._cells(memory.low.shape[1]))
        wanted = cells * self.per_cell
        states = rules.sample(key, game, wanted * self.oversample)
        cell = jax.vmap(lambda state: memory.cell(*view(game, state)[:2])[0])(states)
        cell = jnp.where(jax.vmap(lambda state: rules.terminal(game, state))(states), -1, cell)
        order = cell.argsort()
        cell = cell[order]
        rank = jnp.where(cell < 0, len(cell), jnp.arange(len(cell)) - jnp.searchsorted(cell, cell))
        info = {"coverage": (rank == self.per_cell - 1).sum() / cells}
        return Explored(batch.take(states, order[rank.argsort()[:wanted]]), memory, info=info)


class _SelfPlay(Struct):
    """`queries` episodes that carry on from one iteration to the next.

    Attributes:
        queries: Episodes in play, each of which gives one state to an iteration.
        stride: Moves that each makes in an iteration.
        horizon: An episode restarts at its ending, or after this many moves on average.
        anywhere: The share of restarts from `sample_state` instead of `initial_state`.
    """

    queries: int = 1024
    stride: int = 4
    horizon: float = 100.0
    anywhere: float = 0.0

    def _validate(self) -> None:
        check_count(self, "queries", "stride")
        check_range(self, "horizon", low=1)
        check_range(self, "anywhere", high=1)

    def _behave(self, logits: Array, legal: Array) -> Array:
        raise NotImplementedError

    def _starts(self, game: Game, seeds: Seed) -> State:
        """New episodes [N]."""
        starts = rules.from_keys(game, seeds.fork(4).key(), initial=True)
        if not (overrides(game, "sample_state") and overrides(game, "initial_state")):
            return starts
        sampled = rules.from_keys(game, seeds.fork(5).key())
        return backup.select(seeds.uniform(3) < self.anywhere, sampled, starts)

    def _advance(
        self, key: Array, game: Game, states: State | None, logits: Logits, moves: int
    ) -> State:
        """The episodes [N] after this many moves. Without `states`, the first move starts them."""

        def move(state: State, seed: Seed) -> tuple[State, Array]:
            chances = self._behave(logits(state), rules.legal(game, state))
            after = backup.simulate(game, state, pick(chances, seed.uniform(2)), seed.fork(0))
            cut = seed.uniform(1) * self.horizon < 1
            return after.state, after.ended | rules.terminal(game, state) | cut

        def move_all(before: State, index: Array) -> tuple[State, None]:
            seeds = Seed.of(key).child(index * self.queries + jnp.arange(self.queries))
            after, over = jax.vmap(move)(before, seeds)
            over |= (index == 0) & (states is None)
            return backup.select(over, self._starts(game, seeds), after), None

        blank = rules.blank_state(game, self.queries)
        return jax.lax.scan(move_all, blank if states is None else states, jnp.arange(moves))[0]

    def init(self, key: Array, game: Game) -> Explored:
        moves = 64  # random play spreads the episodes out
        states = self._advance(key, game, None, lambda _: jnp.zeros(game.num_actions), moves)
        return Explored(only_live(game, states), states, moves * self.queries)

    def __call__(self, key: Array, game: Game, memory: State, logits: Logits) -> Explored:
        states = self._advance(key, game, memory, logits, self.stride)
        return Explored(states, states, self.stride * self.queries)


class EpsilonGreedyPlay(_SelfPlay):
    """Self-play with the policy's best action, or with chance `epsilon` a random legal one.

    Also takes `queries`, `stride`, `horizon` and `anywhere`.
    """

    epsilon: float = 0.2

    def _validate(self) -> None:
        super()._validate()
        check_range(self, "epsilon", high=1)

    def _behave(self, logits: Array, legal: Array) -> Array:
        greedy = backup.boltzmann(logits, legal, 0.0)
        return (1 - self.epsilon) * greedy + self.epsilon * legal / legal.sum()


class BoltzmannPlay(_SelfPlay):
    """Self-play that samples the policy, with its logits divided by `temperature`.

    Also takes `queries`, `stride`, `horizon` and `anywhere`.
    """

    temperature: float = 1.0

    def _validate(self) -> None:
        super()._validate()
        check_range(self, "temperature")

    def _behave(self, logits: Array, legal: Array) -> Array:
        return backup.boltzmann(logits, legal, self.temperature)


def wander(
    key: Array, game: Game, states: State, logits: Logits, epsilon: Any, moves: Any
) -> tuple[State, Array]:
    """Walk from states [N] for up to `moves` (a number, or [N]), stopping short of any ending.

    With chance `epsilon` (likewise) a walker explores: it mostly repeats a random action, which
    gets further than fresh random actions do. Returns the last live states and the moves made.
    """

    def move(step: Array, seed: Seed, chance: Array, limit: Array, walker: Any) -> Any:
        state, habit, made, going = walker
        seed, legal = seed.child(step), rules.legal(game, state)
        keep = legal[habit] & (seed.uniform(3) < 0.9) & (step > 0)
        habit = jnp.where(keep, habit, pick(legal.astype(float), seed.uniform(1)))
        chosen = backup.boltzmann(logits(state), legal, 0.0).argmax().astype(jnp.int32)
        action = jnp.where(seed.uniform(2) < chance, habit, chosen)
        after, going = backup.simulate(game, state, action, seed.fork(0)), going & (step < limit)
        stays = going & ~after.ended
        return backup.select(stays, after.state, state), habit, made + going, stays

    count = batch.size(states)
    settings = [jnp.broadcast_to(x, count) for x in (epsilon, moves)]
    seeds, zeros = Seed.of(key).child(jnp.arange(count)), jnp.zeros(count, jnp.int32)
    going = ~jax.vmap(lambda state: rules.terminal(game, state))(states)
    move_all: Any = jax.vmap(move, (None, 0, 0, 0, 0))
    _, (states, _, made, _) = jax.lax.while_loop(
        lambda carry: carry[1][3].any(),
        lambda carry: (carry[0] + 1, move_all(carry[0], seeds, *settings, carry[1])),
        (0, (states, zeros, zeros, going)),
    )
    return states, made
