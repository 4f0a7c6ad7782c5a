"""Judge policies, by play and by their exploitability."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import backup, batch, rules
from .core import Game, Solution, State, Wrapper
from .exact import finite_form, policy_table, solve_reached
from .freeze import freeze
from .functions import as_pytree, guide, policy_chances
from .noise import Key
from .reach import TooLarge
from .search import Search
from .seeds import Seed, as_key, pick, split
from .struct import Struct
from .tabular import TabularGame


class Estimate(NamedTuple):
    """A mean and its standard error, which is 0 for an exact figure."""

    mean: Any
    standard_error: Any


class Outcome(NamedTuple):
    """What `play` found.

    Attributes:
        mean, standard_error: Of the maximizer's return.
        returns, ended: Each episode's return, and whether it reached an ending.
    """

    mean: Array
    standard_error: Array
    returns: Array
    ended: Array


class Planner(Struct):
    """A player that runs `search(key, game, value, state, prior)` before each move."""

    search: Any
    value: Any = None
    prior: Any = None


def _player(game: Game, player: Any) -> Any:
    """A pytree: a `Planner`, or a function from one state to probabilities, or None."""
    player = player.policy if isinstance(player, Solution) else player
    player = Planner(player) if isinstance(player, Search) else player
    if isinstance(player, Planner):
        return Planner(player.search, guide(game, player.value, player.prior))
    return as_pytree(player, game)


def _moves(seed: Seed, game: Game, player: Any, states: State) -> tuple[Array, Array]:
    """Actions [N], and whether each is a proper choice."""
    if isinstance(player, Planner):
        plan = player.search(seed.key(), game, player.value, states)
        return plan.action, ~jnp.isnan(plan.value)
    chances = batch.map_states(
        functools.partial(policy_chances, game, player), states, (batch.size(states),)
    )
    return jax.vmap(pick)(chances, seed.uniform(jnp.arange(len(chances)))), chances.sum(1) > 0


def play(
    key: Array,
    game: Game,
    player: Any,
    opponent: Any = "same",
    *,
    episodes: int = 256,
    steps: int = 1000,
    discounted: bool = True,
    starts: State = None,
) -> Outcome:
    """Play episodes in one batch, `player` as the maximizer and `opponent` as the minimizer.

    Each is a `Solution`, a search, a `Planner`, a function from one state to an action or to
    probabilities, or None for random play. By default `player` plays both sides. A player with
    no weight on any legal action makes the return NaN.

    Args:
        steps: Episodes are cut off after this many moves.
        discounted: False sums the rewards as they are.
        starts: A state for each episode. Default: `episodes` draws of `initial_state`.
    """
    game, players = freeze(game), [player] if isinstance(opponent, str) else [player, opponent]
    first, rest = split(as_key(key), 2)
    if starts is None:
        starts = rules.sample(first, game, episodes, initial=True)
    starts, shape = batch.as_states(game, starts)
    starts = batch.reshape(starts, len(shape), (math.prod(shape),))
    discount = game.discount if discounted else np.float64(1)
    return _play(rest, game, [_player(game, x) for x in players], starts, steps, discount)


@jax.jit
def _play(
    key: Array, game: Game, players: Any, starts: State, steps: Array, discount: Any
) -> Outcome:
    count = batch.size(starts)

    def move(carry: Any) -> Any:
        step, states, ended, returns, weight = carry
        seed = Seed.of(key).child(step)
        choices = [_moves(seed.child(0), game, player, states) for player in players]
        maximizer = jax.vmap(lambda state: rules.maximizer(game, state))(states)
        actions, proper = backup.select(maximizer, choices[0], choices[-1])
        seeds = seed.child(1).child(jnp.arange(count))
        after = jax.vmap(functools.partial(backup.simulate, game))(states, actions, seeds)
        returns += jnp.where(ended, 0, jnp.where(proper, weight * after.reward, jnp.nan))
        states = backup.select(ended | after.ended, states, after.state)
        return step + 1, states, ended | after.ended, returns, weight * discount

    ended = jax.vmap(lambda state: rules.terminal(game, state))(starts)
    start = 0, starts, ended, jnp.zeros(count), jnp.ones(())
    _, _, ended, returns, _ = jax.lax.while_loop(
        lambda c: (c[0] < steps) & ~c[2].all(), move, start
    )
    return Outcome(returns.mean(), returns.std(ddof=1) / math.sqrt(count), returns, ended)


class _Against(Wrapper):
    """A game in which one side's moves are chance, drawn from a fixed policy."""

    policy: Any
    as_maximizer: bool

    noise = Key()

    def step(self, state: State, action: Array, noise: Array) -> tuple[State, Array]:
        seed = Seed.of(noise)
        forced = pick(policy_chances(self.source, self.policy, state), seed.uniform())
        action = jnp.where(self._free(state), action, forced)
        return backup.simulate(self.source, state, action, seed.child(0))[:2]

    def _free(self, state: State) -> Array:
        return rules.maximizer(self.source, state) == self.as_maximizer

    def legal(self, state: State) -> Array:
        only = jnp.arange(self.num_actions) == 0
        return jnp.where(self._free(state), rules.legal(self.source, state), only)

    def maximizer(self, state: State) -> Any:
        return self.as_maximizer


def exploitability(
    key: Array,
    game: Game,
    policy: Any,
    search: Any = None,
    *,
    episodes: int = 256,
    steps: int = 1000,
) -> Estimate:
    """The best-response gap of a policy that plays both sides, over the initial states.

    That is what a best-responding maximizer gets against it, less what the maximizer gets
    against a best-responding minimizer. It is 0 for an optimal policy; in an MDP it is the regret.

    Without `search` the gap is exact, and the game must be finite. With a search or a `Planner`,
    that plays the responses, and the estimate is a lower bound.
    """
    game = freeze(game)
    if search is None:
        with contextlib.suppress(TooLarge):
            if rules.num_outcomes(game):
                return _exact_gap(as_key(key), game, policy)
        raise ValueError(
            f"{type(game).__name__} has too many states or outcomes for an exact gap. Pass a "
            "search, such as PUCT(200), to estimate it."
        )
    fixed = _player(game, policy)
    most, least = (
        play(key, _Against(game, fixed, side), search, episodes=episodes, steps=steps).returns
        for side in (True, False)
    )
    return Estimate((most - least).mean(), (most - least).std(ddof=1) / math.sqrt(episodes))


def _exact_gap(key: Array, game: Game, policy: Any) -> Estimate:
    reached = finite_form(game, policy=policy)
    chances, movers = policy_table(game, reached, policy), reached.table.maximizer
    high, low = (solve_reached(game, reached, chances=chances, fixed=x) for x in (~movers, movers))
    if not (high.converged and low.converged):
        return Estimate(np.inf, 0.0)
    if isinstance(game, TabularGame):
        weights = np.asarray(game.initial, np.float64)
        gaps = np.asarray(high.value(reached.states) - low.value(reached.states))
        return Estimate(float(np.where(weights > 0, gaps, 0) @ weights / weights.sum()), 0.0)
    starts = rules.sample(key, game, 4096, initial=True)
    gaps = np.asarray(high.value(starts) - low.value(starts), float)
    gaps = gaps[~np.isnan(gaps)]  # dead ends
    return Estimate(float(gaps.mean()), float(gaps.std() / len(gaps) ** 0.5))
