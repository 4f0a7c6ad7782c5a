"""The Bellman residual, and the estimate of a value's error that rests on it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import backup, batch, rules
from .audit import Effort, audit
from .core import Game, State
from .freeze import freeze
from .functions import Policy, Value, as_pytree, guide
from .seeds import Seed, as_key


def bellman_residual(key: Array, game: Game, value: Any, states: State, width: int = 256) -> Array:
    """TV - V [...] at states [...], with `width` draws for each action."""
    game = freeze(game)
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


def estimate_error(
    key: Array, game: Game, value: Value, policy: Policy, probes: int = 1024, width: int = 128
) -> tuple[Any, Any]:
    """An estimate of a value's sup-norm error, and the simulator calls that it took.

    It is the audit that `solve` makes, with `probes` * `width` draws for each action. The policy
    shows where play goes.
    """
    game = freeze(game)
    effort = Effort.of(game, 8 * probes * width * game.num_actions)
    effort = effort._replace(draws=probes * width * game.num_actions)
    found = audit(Seed.of(key), game, value, as_pytree(policy, game), effort)
    return found.verdict.error, found.transitions
