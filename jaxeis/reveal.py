"""Give a solver features that hold all that matters in a state, and no more."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import backup, batch, rules
from .audit import Effort
from .core import Game, State, Wrapper, flatten, overrides
from .region import Region, survey
from .regress import MAX_DIMENSIONS
from .relevance import idle_leaves, leaves_read
from .seeds import Seed
from .walk import look, look_on_host

MAX_COORDINATES = 32  # a larger state is a poor stand-in for the features that a user chose
TWINS = 1024  # pairs of states for each coordinate


class Revealed(Wrapper):
    """`source`, with the `idle` leaves of a state seen as 0. If `whole`, regressors see the state
    itself in place of the source's features."""

    idle: tuple[int, ...]
    whole: bool

    def _overrides(self, method: str) -> bool:
        if method == "features":  # so that a grid makes its states from their features
            return not self.whole and self.source._overrides(method)
        return super()._overrides(method)

    def features(self, state: State) -> Array:
        leaves, structure = jax.tree.flatten(state)
        leaves = [jnp.zeros_like(x) if k in self.idle else x for k, x in enumerate(leaves)]
        state = jax.tree.unflatten(structure, leaves)
        return flatten(state) if self.whole else rules.features(self.source, state)


def explore(
    seed: Seed, game: Game, effort: Effort, policy: Callable[[Game], Any] = lambda _: None
) -> tuple[Game, Region | None, int]:
    """The game as a solver should see it; its region, unless it has too many features for a grid;
    and the simulator calls spent. `policy` makes the one that `survey` takes."""

    def surveyed(game: Game) -> tuple[Region | None, int]:
        if game.mover_view or rules.num_features(game) > MAX_DIMENSIONS:
            return None, 0
        region = survey(seed.child(0), game, effort, policy(game))
        return region, region.transitions

    game = _without_idle(game)
    region, calls = surveyed(game)
    own = overrides(game, "features") and rules.state_size(game) <= MAX_COORDINATES
    if not (own and region and len(region.seen.live)):
        return game, region, calls
    revealed, more = _with_hidden(seed.child(1), game, region.seen.states)
    region, again = (region, 0) if revealed is game else surveyed(revealed)
    return revealed, region, calls + more + again


def _without_idle(game: Game) -> Game:
    """The game with features that ignore what cannot matter, such as a step counter."""
    idle = idle_leaves(game)
    read = idle and leaves_read(lambda state: rules.features(game, state), rules.state_spec(game))
    return Revealed(game, idle, False) if any(read[k] for k in idle) else game


def _with_hidden(seed: Seed, game: Game, states: State) -> tuple[Game, int]:
    """The game, seen by its whole state if its features omit a coordinate that changes what
    happens at some of the states [N]; and the simulator calls spent."""
    idle, specs = idle_leaves(game), jax.tree.leaves(rules.state_spec(game))
    owners = np.repeat(range(len(specs)), [spec.size for spec in specs])
    rng, calls = np.random.default_rng(np.array(seed)), 0
    first, other = (batch.take(states, rng.integers(batch.size(states), size=TWINS)) for _ in "ab")
    for coordinate in np.flatnonzero(~np.isin(owners, idle)):
        twins = _swapped(first, other, int(coordinate))
        views = [jax.device_get(look_on_host(game, x)) for x in (first, twins)]
        both = views[0][0] & views[1][0]
        if not _same(*(batch.take(view[1:], both) for view in views)):
            continue
        seeds, calls = seed.child(np.arange(TWINS)), calls + 2 * TWINS * game.num_actions
        moves = [batch.take(jax.device_get(_move(game, x, seeds)), both) for x in (first, twins)]
        if not _same(*moves):
            source = game.source if isinstance(game, Revealed) else game
            return Revealed(source, idle, True), calls
    return game, calls


def _swapped(states: State, others: State, coordinate: int) -> State:
    leaves, structure = jax.tree.flatten(states)
    swapped = []
    for leaf, other in zip(leaves, jax.tree.leaves(others), strict=True):
        chosen = (np.arange(leaf[0].size) == coordinate).reshape(leaf.shape[1:])
        swapped.append(np.where(chosen, other, leaf))
        coordinate -= leaf[0].size
    return jax.tree.unflatten(structure, swapped)


def _same(first: Any, second: Any) -> bool:
    return jax.tree.all(jax.tree.map(lambda a, b: np.array_equal(a, b, True), first, second))


@batch.brief
def _move(game: Game, states: State, seeds: Seed) -> Any:
    def one(state: State, seed: Seed, action: Array) -> Any:
        after = backup.simulate(game, state, backup.safe_action(game, state, action), seed)
        view = look(game, backup.live_state(game, state, after))
        return after.reward, after.ended, view, rules.legal(game, state)

    every = jax.vmap(jax.vmap(one, (None, None, 0)), (0, 0, None))
    return every(states, seeds, jnp.arange(game.num_actions, dtype=jnp.int32))
