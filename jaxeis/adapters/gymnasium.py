"""Gymnasium environments that publish their transition tables."""

from typing import Any

import numpy as np
from scipy import sparse

from ..tabular import TabularGame


def from_gymnasium(env: Any, discount: float = 0.99) -> TabularGame:
    """The table `env.unwrapped.P`. States keep their numbers; one more, the last, is the ending.

    An ending belongs to a transition, not to the state that it names. Time limits are ignored.
    """
    env = env.unwrapped
    if not hasattr(env, "P"):
        raise TypeError(
            f"{type(env).__name__} has no transition table P. Write it as a Game, use from_gymnax, "
            "or log its transitions for IterVAML."
        )
    states, actions = len(env.P), len(env.P[0])
    entries = [
        (state * actions + action, states if ended else after, chance, reward)
        for state in range(states)
        for action in range(actions)
        for chance, after, reward, ended in env.P[state][action]
    ]
    rows, columns, chances, rewards = map(np.array, zip(*entries, strict=True))
    shape = ((states + 1) * actions, states + 1)
    initial = getattr(env, "initial_state_distrib", None)
    return TabularGame(
        sparse.csr_array((chances.astype(float), (rows, columns)), shape),
        np.bincount(rows, chances * rewards, shape[0]).reshape(-1, actions),
        discount,
        terminal=np.arange(states + 1) == states,
        initial=None if initial is None else np.append(initial, 0),
    )
