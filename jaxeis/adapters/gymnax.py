"""Control tasks from gymnax."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import backup, batch, rules
from ..core import Game, State
from ..noise import Key
from ..seeds import Seed

MAX_ACTIONS = 10_000
_NEVER = 2**30  # a time limit that no episode reaches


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
        endless = self.params.replace(max_steps_in_episode=_NEVER)
        # One-step tasks call every state terminal, their first too.
        return jnp.asarray(self.env.is_terminal(state, endless), bool) & (state.time > 0)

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

        def draw(seed: Seed) -> State:
            fields = {}
            for index, (name, (low, high)) in enumerate(self.box.items()):
                u = seed.fork(index).uniform(jnp.arange(low.size)).reshape(low.shape)
                fields[name] = (low + (high - low) * u).astype(getattr(start, name).dtype)
            return start.replace(**fields)

        tries = jax.vmap(draw)(Seed.of(key).child(jnp.arange(8)))
        ended = jax.vmap(lambda state: self.terminal(state.replace(time=1)))(tries)
        return backup.select(ended.all(), start, batch.take(tries, ended.argmin()))


def from_gymnax(env: Any, params: Any, discount: float = 0.99, actions: Any = 5) -> Game:
    """A gymnax environment. Its states are gymnax's, and its time limit is not an ending.

    Args:
        actions: For continuous actions: the grid points along each axis, or an array of the
            actions to choose from. The game's `actions[action]` is what `env.step` takes.
    """
    space = env.action_space(params)
    table = np.arange(space.n, dtype=np.int32) if hasattr(space, "n") else _grid(space, actions)
    key = jax.eval_shape(jax.random.key, 0)
    spec = jax.eval_shape(env.reset_env, key, params)[1]

    def outcome(key: Array) -> Any:
        state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), spec)
        return env.step_env(key, state, jnp.asarray(table[0]), params)[1:3]

    noise = Key() if rules.varies(outcome, key) else None
    return GymnaxGame(env, params, jnp.asarray(table), _box(env, params, spec), noise, discount)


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
