"""Keep offline learning to the actions that the log has tried.

Nothing corrects a guess about an action that was never taken, and a max seeks out the guesses
that are too high.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import rules
from .core import Game, State, Wrapper
from .data import Transitions
from .neural import Neural
from .regress import Examples
from .seeds import split


class Supported(Wrapper):
    """`source` with only the actions whose logged rate is at least `least` times the top rate.

    `behaviour` is the fitted logging policy.
    """

    behaviour: Any
    least: float

    def legal(self, state: State) -> Array:
        legal = rules.legal(self.source, state)
        logits = jnp.where(legal, self.behaviour(self.source, state)[1], -jnp.inf)
        return legal & ~(logits < logits.max() + jnp.log(self.least))


def fit_behaviour(key: Array, game: Game, data: Transitions, table: Any) -> Any:
    """The logging policy: by counts if there is a `table` regressor, else by a small network."""
    count, keys = len(data.action), split(key, 2)
    steps = min(1000, 1 + count // 8)  # longer training would find gaps that are only chance
    regressor = table or Neural(hidden=(32,), steps=steps, learning_rate=0.03)
    taken, zeros = jax.nn.one_hot(data.action, game.num_actions), jnp.zeros((count, 1))
    examples = Examples(data.state, zeros, 1 + zeros, taken)
    blank = regressor.init(keys[0], game, data.state, examples)
    return regressor.fit(keys[1], game, blank, examples)


def coverage(game: Supported, states: State) -> Array:
    """The share of the legal actions at states [N] that the log supports."""
    kept, legal = (jax.vmap(lambda x, g=g: rules.legal(g, x))(states) for g in (game, game.source))
    return kept.sum() / legal.sum()
