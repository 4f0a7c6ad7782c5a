"""Logged transitions, and the game that stands for a problem known only through them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch
from .core import Game, State
from .struct import is_concrete


class Transitions(NamedTuple):
    """N logged steps.

    Attributes:
        state, next_state: [N]. After a time limit, the next state is the last one, not a reset.
        action: [N] integers.
        reward: [N], the maximizer's.
        ended: [N], whether the game was over. A time limit is not an ending. Default: never.
    """

    state: State
    action: Any
    reward: Any
    next_state: State
    ended: Any = None


def cleaned(game: Game, data: Transitions) -> Transitions:
    """The data as arrays [N] of the right dtypes, or an error that names the first bad row."""
    if not isinstance(data, Transitions):
        raise TypeError(f"data must be jaxeis.Transitions, not {type(data).__name__}.")
    xp: Any = np if is_concrete(data) else jnp
    (state, shape), (after, other) = (
        batch.as_states(game, x) for x in (data.state, data.next_state)
    )
    action, reward = xp.asarray(data.action), xp.asarray(data.reward, float)
    ended = xp.zeros(shape, bool) if data.ended is None else xp.asarray(data.ended)
    shapes = [shape, action.shape, reward.shape, other, ended.shape]
    if len(set(shapes)) > 1 or not shape or 0 in shape:
        raise ValueError(f"The fields of Transitions need the same batch shape, not {shapes}.")
    data = batch.reshape(
        Transitions(state, action, reward, after, ended), len(shape), (action.size,)
    )
    if xp is np:
        _check_rows(game, jax.device_get(data))
    return data._replace(action=data.action.astype("int32"), ended=data.ended.astype(bool))


def _check_rows(game: Game, data: Transitions) -> None:
    def finite(states: State) -> np.ndarray:
        leaves = [np.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(states)]
        return np.all(leaves, 0)

    for problem, good in {
        f"the action is not one of 0 to {game.num_actions - 1}": np.isin(
            data.action, np.arange(game.num_actions)
        ),
        "the reward is not finite": np.isfinite(data.reward),
        "ended is not True or False": np.isin(data.ended, (0, 1)),
        "a state is not finite": finite(data.state) & (finite(data.next_state) | (data.ended == 1)),
    }.items():
        if not good.all():
            raise ValueError(f"In transition {good.argmin()}, {problem}.")


class LoggedGame(Game):
    """An MDP with no simulator, for `IterVAML`: its states are those in the log, [N].

    Subclass `Game` instead, leaving out `step`, to declare masks, a second player or features.
    """

    states: State
    num_actions: int
    discount: float

    def sample_state(self, key: Array) -> State:
        return batch.take(self.states, jax.random.randint(key, (), 0, batch.size(self.states)))
