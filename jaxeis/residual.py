"""The Bellman residual, and the estimate of a value's error that rests on it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import backup, batch, rules
from .backup import Branches
from .core import Game, State, overrides
from .explore import only_live, wander
from .functions import Policy, Value, guide
from .seeds import Seed, as_key, split

PROBES, WALK, EPISODE = 1024, 32, 1000  # for `estimate_error`: states, and the most moves


def bellman_residual(key: Array, game: Game, value: Any, states: State, width: int = 256) -> Array:
    """TV - V [...] at states [...], with `width` draws for each action."""
    return _residual(
        as_key(key), game, guide(game, value, None), *batch.as_states(game, states), width
    )


@functools.partial(jax.jit, static_argnums=(4, 5))
def _residual(key: Array, game: Game, guide: Any, states: State, shape: Any, width: int) -> Array:
    def one(item: Any) -> Array:
        state, seed = item
        q = backup.action_values(game, lambda x: guide(x)[0], state, seed, width)
        best = backup.best_value(q, rules.legal(game, state), rules.maximizer(game, state))
        return jnp.where(rules.terminal(game, state), 0, best - guide(state)[0])

    seeds = Seed.of(key).child(jnp.arange(math.prod(shape)).reshape(shape))
    return batch.map_states(one, (states, seeds), shape)


@functools.partial(jax.jit, static_argnames=("probes", "width"))
def estimate_error(
    key: Array, game: Game, value: Value, policy: Policy, probes: int = PROBES, width: int = 128
) -> tuple[Any, Any]:
    """An estimate of a value's sup-norm error, and the simulator calls that it took.

    It is the largest Bellman residual times the horizon: 1 / (1 - discount), or at discount 1
    the longest of the policy's episodes. The probes are sampled states and the states that play
    leads to, so it shows when play leaves the fitted region. Sampling noise only raises it.
    """
    keys, index = split(key, 3), jnp.arange(probes)
    starts = only_live(game, rules.sample(keys[0], game, probes))

    def walk(plan: tuple[Array, Array]) -> tuple[State, Array]:
        states, made = wander(
            keys[1], game, starts, lambda x: policy.model(policy.game, x)[1], *plan
        )
        return states, made.max()

    # Short walks to the probes, and then whole episodes: in a loop, so that they compile once.
    limit = jnp.where(game.discount < 1, 0, EPISODE * overrides(game, "terminal"))
    moves = jnp.stack([index % 2 * (1 + index // 4 % WALK), jnp.full(probes, limit)])
    exploring = jnp.stack([0.5 * (index % 4 == 1), jnp.zeros(probes)])
    states, made = jax.lax.map(walk, (exploring, moves))
    residual = abs(bellman_residual(keys[2], game, value, batch.take(states, 0), width)).max()
    horizon = jnp.asarray(1, float) / (1 - game.discount)
    horizon = jnp.where(made[1] < limit, jnp.maximum(made[1], 1), horizon)
    calls = probes * (made.sum().astype(float) + game.num_actions * Branches.of(game, width).count)
    return jnp.where(jnp.isinf(horizon), jnp.inf, residual * horizon), calls


def error_cost(game: Game, width: int) -> int:
    """The most simulator calls that `estimate_error` takes."""
    return PROBES * (game.num_actions * width + WALK + EPISODE * int(game.discount == 1))
