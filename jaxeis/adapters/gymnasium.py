"""Gymnasium environments that publish their transition tables."""

import collections
import copy
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse, special

from ..tabular import TabularGame
from .origin import origin

# Gymnasium's classes whose `step` and `reset` change neither the dynamics nor the rewards.
_HARMLESS = {
    *("Wrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("ObservationWrapper", "TimeAwareObservation", "FrameStackObservation"),
}
_TOY_TEXT = "gymnasium.envs.toy_text."  # its tasks draw each step from P, and never change P
REPLAY = 20_000  # steps, or half a second: enough to try each of Taxi's 3,000 moves a few times
SURPRISE = 30  # nats; a faithful environment gives a count this unlikely once in 1e13
REPEATS = 256  # calls of a reward function, in all, to see that it has no noise and no memory

Step = tuple[int, int, int | None, float]  # state, action, next state (None: the ending), reward


def from_gymnasium(env: Any, discount: float = 0.99) -> TabularGame:
    """The table `env.unwrapped.P`. States keep their numbers; one more, the last, is the ending.

    An ending belongs to a transition, not to the state that it names. Time limits are ignored.
    `TransformReward` and `ClipReward` are applied. Any other wrapper that may change the problem
    is refused, and so is an environment whose `step` strays from its table.
    """
    base = env.unwrapped
    if not hasattr(base, "P"):
        raise TypeError(
            f"{type(base).__name__} has no transition table P. Write it as a Game, use "
            "from_gymnax, or log its transitions for IterVAML."
        )
    functions = _reward_functions(env)
    states, actions = len(base.P), len(base.P[0])
    entries = [
        (state * actions + action, states if ended else after, chance, reward)
        for state in range(states)
        for action in range(actions)
        for chance, after, reward, ended in base.P[state][action]
    ]
    rows, columns, chances, rewards = map(np.array, zip(*entries, strict=True))
    for function in functions:
        rewards = _transformed(function, rewards)
    shape = ((states + 1) * actions, states + 1)
    initial = getattr(base, "initial_state_distrib", None)
    game = TabularGame(
        sparse.csr_array((chances.astype(float), (rows, columns)), shape),
        np.bincount(rows, chances * rewards, shape[0]).reshape(-1, actions),
        discount,
        terminal=np.arange(states + 1) == states,
        initial=None if initial is None else np.append(initial, 0),
    )
    _check_step(base)
    return game


def _is_library(env: Any, method: str, names: set[str]) -> bool:
    module, name = origin(env, method)
    return module.startswith("gymnasium.") and name in names


def _reward_functions(env: Any) -> list[Callable[[Any], Any]]:
    """What the wrappers do to a reward, innermost first."""
    if env is env.unwrapped:
        return []
    harmless = _is_library(env, "step", _HARMLESS)
    transforms = _is_library(env, "step", {"RewardWrapper"})
    transforms &= _is_library(env, "reward", {"TransformReward"})
    if not (harmless or transforms) or not _is_library(env, "reset", _HARMLESS):
        raise ValueError(
            f"The wrapper {type(env).__name__} may change the dynamics or the rewards, and the "
            "table P does not show how. Use TransformReward for a function of the reward, pass "
            "env.unwrapped to solve without the wrappers, or write a Game."
        )
    return _reward_functions(env.env) + ([env.reward] if transforms else [])


def _transformed(function: Callable[[Any], Any], rewards: np.ndarray) -> np.ndarray:
    distinct, index = np.unique(rewards, return_inverse=True)
    rounds = range(max(2, REPEATS // len(distinct)))
    results = np.array([[function(reward) for reward in distinct.tolist()] for _ in rounds], float)
    if not np.array_equal(results[1:], results[:-1], equal_nan=True):
        raise ValueError(
            "TransformReward's function gave different results for one reward. Give it the mean."
        )
    return results[0].ravel()[index]


def _check_step(env: Any) -> None:
    """Refuse an environment whose `step` does what its table does not say."""

    def refuse(problem: str) -> ValueError:
        return ValueError(
            f"{type(env).__name__} does not follow its table P: {problem}. Put the change in P, "
            "or write a Game."
        )

    if getattr(env, "fickle_passenger", False) and getattr(env, "fickle_probability", 1):
        raise refuse("with fickle_passenger=True, the destination can change")
    if "step" in vars(env):  # a copy's would still act on the original
        raise refuse("its step was replaced")
    modules = [origin(env, method)[0] for method in ("step", "reset")]
    if modules[0] in ("", "gymnasium.core") or all(x.startswith(_TOY_TEXT) for x in modules):
        return
    try:
        counts = collections.Counter(_replay(_silent_copy(env)))
    except Exception as error:  # the user's code, which may raise anything
        message = f"{type(env).__name__}.step could not be checked against its table P: {error!r}"
        warnings.warn(message, stacklevel=3)
        return
    for problem in _disagreements(env.P, counts):
        raise refuse(problem)


def _silent_copy(env: Any) -> Any:
    """A deep copy that draws nothing, and lacks what cannot be copied, such as a window."""
    twin = object.__new__(type(env))
    memo = {id(env): twin}
    for name, value in vars(env).items():
        try:
            vars(twin)[name] = copy.deepcopy(value, memo)
        except (TypeError, copy.Error):
            vars(twin)[name] = None
    vars(twin).update(render_mode=None, render=lambda *_, **__: None)
    return twin


def _replay(env: Any) -> Iterator[Step]:
    """Seeded random play. Its second half jumps between states, as play may never get far."""

    def state_of(observation: Any) -> int:
        return int(observation if isinstance(observation, int | np.integer) else env.s)

    rng, state = np.random.default_rng(0), state_of(env.reset(seed=0)[0])
    outcomes = (x for s in range(len(env.P)) for a in range(len(env.P[0])) for x in env.P[s][a])
    live = sorted({after for chance, after, _, ended in outcomes if chance and not ended} | {state})
    movable = np.array_equal(getattr(env, "s", -1), state)  # where the toy-text tasks keep it
    for index, action in enumerate(rng.integers(len(env.P[0]), size=REPLAY).tolist()):
        if movable and index > REPLAY // 2:
            env.s = state = live[index % len(live)]
        seen, reward, ended, cut, _ = env.step(action)
        yield state, action, None if ended else state_of(seen), float(reward)
        state = state_of(env.reset()[0] if ended or cut else seen)


def _disagreements(table: Any, counts: dict[Step, int]) -> Iterator[str]:
    """The steps that the table rules out, or makes far too rare or too common."""
    tries: collections.Counter[tuple[int, int]] = collections.Counter()
    for (state, action, *_), count in counts.items():
        tries[state, action] += count
    for (state, action, after, reward), count in counts.items():
        chance = sum(
            p
            for p, listed, paid, ended in table[state][action]
            if (None if ended else listed) == after and math.isclose(paid, reward, rel_tol=1e-6)
        )
        chance, total = min(chance, 1), tries[state, action]
        observed, expected = (
            np.array([count, total - count]),
            total * np.array([chance, 1 - chance]),
        )
        if special.rel_entr(observed, expected).sum() > SURPRISE:  # Chernoff's bound
            yield (
                f"in state {state}, action {action} led to {'the end' if after is None else after} "
                f"with reward {reward:g} in {count} of {total} steps, and P gives that {chance:g}"
            )
