"""Board games from pgx."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import rules
from ..core import Game, State
from ..noise import Key

# pgx does not declare these facts about its games.
_HIDDEN = {"kuhn_poker", "leduc_holdem", "sparrow_mahjong", "bridge_bidding", "mahjong"}
_LARGEST_RETURN = {"backgammon": 3.0}


class PgxGame(Game):
    env: Any
    num_actions: int
    noise: Any
    discount: float
    value_bound: float

    mover_view = property(lambda self: self.env.num_players == 2)

    def step(self, state: State, action: Array, noise: Any) -> tuple[State, Array]:
        after = self.env.step(state, action, noise)
        return after, after.rewards[0]

    def maximizer(self, state: State) -> Array:
        return state.current_player == 0

    def legal(self, state: State) -> Array:
        return state.legal_action_mask

    def terminal(self, state: State) -> Array:
        return state.terminated | state.truncated  # pgx freezes a truncated game

    def features(self, state: State) -> Array:
        return state.observation.ravel()

    def initial_state(self, key: Array) -> State:
        return self.env.init(key)


def from_pgx(env: Any, discount: float = 1.0) -> Game:
    """A pgx environment for one player or two. Its states are pgx's; player id 0 maximizes."""
    if isinstance(env, str):
        raise TypeError(f"Pass an environment, such as pgx.make({env!r}).")
    if env.num_players > 2:
        raise ValueError(f"{env.id} has {env.num_players} players; jaxeis takes one or two.")
    if env.id in _HIDDEN:
        raise ValueError(f"{env.id} has hidden information, which a search would see and use.")
    key = jax.eval_shape(jax.random.key, 0)
    spec = jax.eval_shape(env.init, key)

    def after(key: Array) -> State:
        state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), spec)
        return env.step(state, jnp.int32(0), key)

    noise = Key() if rules.varies(after, key) else None
    bound = _LARGEST_RETURN.get(env.id, 1.0 if type(env).__module__.startswith("pgx.") else jnp.inf)
    bound = bound if env.num_players == 2 else jnp.inf
    return PgxGame(env, spec.legal_action_mask.size, noise, discount, bound)
