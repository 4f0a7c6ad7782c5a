"""Control tasks from gymnax."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import backup, batch, rules
from ..core import Game, State
from ..noise import Key
from ..relevance import leaves_read
from ..seeds import Seed
from ..struct import is_concrete
from .origin import origin

MAX_ACTIONS = 10_000
_NEVER = 2**30  # a time limit that no episode reaches
# gymnax's wrappers whose `step` and `reset` change neither the dynamics nor the rewards.
_HARMLESS = {"LogWrapper", "FlattenObservationWrapper", "LegacyStepAPIWrapper"}


class _NoLimit:
    """A time limit that answers `time >= limit` without a look at the time."""

    def __le__(self, time: Any) -> bool:
        return False

    __lt__ = __le__


def _without_limit(function: Callable[[Any], Any], params: Any) -> Array:
    """The flag `function(params)`, less the time limit that older environments fold into it."""
    try:
        flag = function(params.replace(max_steps_in_episode=_NoLimit()))
    except (TypeError, ValueError):  # it does more with the limit than compare it
        flag = function(params.replace(max_steps_in_episode=_NEVER))
    return jnp.asarray(flag, bool)


class GymnaxGame(Game):
    """`actions[action]` is what the environment takes."""

    env: Any
    params: Any
    actions: Array
    box: dict[str, Any]  # the bounded fields of the state: (low, high)
    noise: Any
    discount: float

    num_actions = property(lambda self: len(self.actions))

    def step(self, state: State, action: Array, noise: Any) -> tuple[State, Array]:
        key = jax.random.key(0) if noise is None else noise
        return self.env.step_env(key, state, self.actions[action], self.params)[1:3]

    def terminal(self, state: State) -> Array:
        def ended(state: State) -> Array:
            return _without_limit(lambda params: self.env.is_terminal(state, params), self.params)

        if any(leaves_read(ended, state)):
            return ended(state)
        with jax.ensure_compile_time_eval():
            always = ended(
                jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), state)
            )
        if is_concrete(always) and not always:
            return jnp.array(False)
        # One-step tasks call every state terminal, their first too.
        return always & (state.time > 0)

    def features(self, state: State) -> Array:
        """The observation, or the state itself where gymnax cannot observe one on its own."""
        for arguments in (state, self.params), (state,):
            try:
                return jnp.ravel(self.env.get_obs(*arguments))
            except (TypeError, NotImplementedError):
                continue
        return super().features(state)

    def initial_state(self, key: Array) -> State:
        return self.env.reset_env(key, self.params)[1]

    def sample_state(self, key: Array) -> State:
        """A reset, with each field that the state space bounds drawn from all of its range."""
        start = jax.tree.map(jnp.asarray, self.initial_state(key))
        if not self.box:
            return start
        tries = jax.vmap(lambda seed: self._in_box(start, seed))(Seed.of(key).child(jnp.arange(8)))
        ended = jax.vmap(lambda state: self.terminal(state.replace(time=1)))(tries)
        return backup.select(ended.all(), start, batch.take(tries, ended.argmin()))

    def _in_box(self, start: State, seed: Seed) -> State:
        fields = {}
        for index, (name, (low, high)) in enumerate(self.box.items()):
            u = seed.fork(index).uniform(jnp.arange(low.size)).reshape(low.shape)
            fields[name] = (low + (high - low) * u).astype(getattr(start, name).dtype)
        return start.replace(**fields)


class FlaggedGame(GymnaxGame):
    """For an environment that reports an ending only as it steps. States are (its state, ended)."""

    def step(self, state: State, action: Array, noise: Any) -> tuple[State, Array]:
        after, reward = super().step(state[0], action, noise)
        given = jax.random.key(0) if noise is None else noise, state[0], self.actions[action]
        ended = _without_limit(lambda params: self.env.step_env(*given, params)[3], self.params)
        return (after, ended.reshape(())), reward

    def terminal(self, state: State) -> Array:
        return state[1]

    def features(self, state: State) -> Array:
        return super().features(state[0])

    def initial_state(self, key: Array) -> State:
        return super().initial_state(key), False

    def sample_state(self, key: Array) -> State:
        start = jax.tree.map(jnp.asarray, super().initial_state(key))
        return self._in_box(start, Seed.of(key).child(0)) if self.box else start, False


def from_gymnax(env: Any, params: Any, discount: float = 0.99, actions: Any = 5) -> Game:
    """A gymnax environment. Its states are gymnax's, and its time limit is not an ending.

    If it has no `is_terminated`, a state is the pair (gymnax's state, whether it has ended). A
    wrapper or subclass that replaces `step` or `reset` is refused, unless it is a harmless one.

    Args:
        actions: For continuous actions: the grid points along each axis, or an array of the
            actions to choose from. The game's `actions[action]` is what `env.step` takes.
    """
    _check_layers(env)
    space = env.action_space(params)
    table = np.arange(space.n, dtype=np.int32) if hasattr(space, "n") else _grid(space, actions)
    key = jax.eval_shape(jax.random.key, 0)
    spec = jax.eval_shape(env.reset_env, key, params)[1]
    flagged = not _knows_endings(env, params, spec)

    def outcome(key: Array) -> Any:
        state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), spec)
        return env.step_env(key, state, jnp.asarray(table[0]), params)[1 : 3 + flagged]

    noise = Key() if rules.varies(outcome, key) else None
    kind = FlaggedGame if flagged else GymnaxGame
    return kind(env, params, jnp.asarray(table), _box(env, params, spec), noise, discount)


def _check_layers(env: Any) -> None:
    """The game calls `step_env` and `reset_env`, so it would miss a change to `step` or `reset`."""
    idle = vars(env).get("_sticky_action_prob") == 0
    for method in "step", "reset":
        module, name = origin(env, method)
        harmless = module.startswith("gymnax.wrappers.") and (name in _HARMLESS or idle)
        if name and not harmless and not module.startswith("gymnax.environments."):
            raise ValueError(
                f"{type(env).__name__} replaces {method}, but from_gymnax calls {method}_env and "
                f"would solve another problem. Make the change in a subclass's {method}_env, pass "
                "the environment without it, or write a Game."
            )
    for inner in vars(env).values():
        if inner is not env and hasattr(inner, "step_env"):
            _check_layers(inner)


def _knows_endings(env: Any, params: Any, spec: State) -> bool:
    """Whether the environment can tell from a state alone that it is terminal."""
    try:
        jax.eval_shape(lambda state: env.is_terminal(state, params), spec)
    except NotImplementedError:
        return False
    return True


def _grid(space: Any, actions: Any) -> np.ndarray:
    if np.ndim(actions):
        return np.asarray(actions, float).reshape(-1, *space.shape)
    low, high = (np.broadcast_to(end, space.shape).ravel() for end in (space.low, space.high))
    if not isinstance(actions, int | np.integer) or not 1 < int(actions) ** len(low) <= MAX_ACTIONS:
        raise ValueError(f"actions must be an int that gives 2 to {MAX_ACTIONS:,} grid points.")
    axes = [np.linspace(a, b, actions) for a, b in zip(low, high, strict=True)]
    return np.array(list(itertools.product(*axes))).reshape(-1, *space.shape)


def _box(env: Any, params: Any, spec: State) -> dict[str, Any]:
    """Bounds for the state's real fields. Discrete ones obey rules that their space omits."""
    try:
        spaces = env.state_space(params).spaces
    except (NotImplementedError, AttributeError):
        return {}
    box = {}
    for name, space in spaces.items():
        field = getattr(spec, name, None)
        if name == "time":
            continue
        if field is None or not hasattr(space, "low") or field.dtype.kind != "f":
            return {}
        ends = tuple(np.broadcast_to(end, field.shape) for end in (space.low, space.high))
        if np.abs(ends).max() < 1e30:
            box[name] = ends
    return box
