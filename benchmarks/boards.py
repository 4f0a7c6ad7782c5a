"""A pgx game with one network, wired up for both jaxeis and mctx."""

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pgx
from flax import nnx

import jaxeis

from .harness import KEY

SEARCHES = {"PUCT": jaxeis.PUCT, "Gumbel": jaxeis.GumbelMCTS}


class Convolutional(nnx.Module):
    """From a flat observation to the mover's value and logits."""

    def __init__(self, shape, actions):
        rngs, self.shape = nnx.Rngs(0), shape
        self.first, self.second = (nnx.Conv(n, 16, (3, 3), rngs=rngs) for n in (shape[-1], 16))
        self.last = nnx.Linear(16 * shape[0] * shape[1], actions + 1, rngs=rngs)

    def __call__(self, x):
        x = jax.nn.relu(self.second(jax.nn.relu(self.first(x.reshape(self.shape)))))
        output = self.last(x.ravel())
        return jnp.tanh(output[0]), output[1:]


def _lines():
    """Connect Four's 69 lines of four, as a matrix [42, 69] from squares to lines."""
    lines = [
        [(row + k * down) * 7 + column + k * right for k in range(4)]
        for down, right in [(0, 1), (1, 0), (1, 1), (1, -1)]
        for row in range(6 - 3 * down)
        for column in range(7)
        if 0 <= column + 3 * right < 7
    ]
    return np.eye(42)[lines].sum(1).T


def open_lines(x):
    """A Connect Four heuristic: the stones on lines still open, and a taste for the centre."""
    own, other = x.reshape(42, 2).T @ _lines()
    score = (own**2 * (other == 0) - other**2 * (own == 0)).sum()
    return jnp.tanh(0.03 * score), -0.3 * abs(jnp.arange(7) - 3.0)


def mctx_search(env, network, rule, simulations, key, states, noise=0.0):
    def evaluate(states):
        value, logits = jax.vmap(lambda x: network(x.ravel().astype(float)))(states.observation)
        return {
            "value": jnp.where(states.terminated, 0, value),
            "prior_logits": jnp.where(states.legal_action_mask, logits, -1e9),
        }

    def expand(_params, _key, actions, before):
        after = jax.vmap(env.step)(before, actions)
        reward = jnp.take_along_axis(after.rewards, before.current_player[:, None], 1)[:, 0]
        return mctx.RecurrentFnOutput(
            reward=reward, discount=after.terminated - 1.0, **evaluate(after)
        ), after

    arguments = (
        None,
        key,
        mctx.RootFnOutput(embedding=states, **evaluate(states)),
        expand,
        simulations,
        ~states.legal_action_mask,
    )
    if rule == "PUCT":
        return mctx.muzero_policy(*arguments, dirichlet_fraction=0.0, temperature=0.0)
    return mctx.gumbel_muzero_policy(*arguments, gumbel_scale=noise)


def guide(network):
    """The network as jaxeis takes it: the maximizer's value, and logits."""

    def evaluate(state):
        value, logits = network(state.observation.ravel().astype(float))
        return jnp.where(state.current_player == 0, value, -value), logits

    return evaluate


class Board:
    def __init__(self, name, evaluator="linear"):
        self.env = env = pgx.make(name)
        self.game = jaxeis.from_pgx(env)
        shape, actions = env.observation_shape, env.num_actions
        weights = (
            0.1 * jax.random.normal(KEY, (np.prod(shape), actions + 1)) * (evaluator == "linear")
        )
        self.network = lambda x: (jnp.tanh((x @ weights)[0]), (x @ weights)[1:])
        if evaluator == "convolutional":
            self.network = Convolutional(shape, actions)
        if evaluator == "open lines":
            self.network = open_lines

    def positions(self, count, moves=4):
        """After this many random moves (a number, or [count]), stopping short of any ending."""
        starts = jax.vmap(self.env.init)(jax.random.split(KEY, count))
        flat = jnp.zeros(self.env.num_actions)
        return jax.jit(
            lambda s: jaxeis.explore.wander(KEY, self.game, s, lambda _: flat, 1.0, moves)[0]
        )(starts)

    def ours(self, rule, simulations):
        return jax.jit(
            lambda states: SEARCHES[rule](simulations)(KEY, self.game, guide(self.network), states)
        )

    def theirs(self, rule, simulations):
        def search(states):
            found = mctx_search(self.env, self.network, rule, simulations, KEY, states)
            return found.action, found.action_weights

        return jax.jit(search)

    def points(self, first, second, starts):
        """The first policy's points [2 * count] from the starts [count], with each colour."""
        step, points = jax.jit(jax.vmap(self.env.step)), []
        for side, players in enumerate([(first, second), (second, first)]):
            states, total, ply = starts, 0, 0
            while not states.terminated.all():
                states = step(states, players[ply % 2](states))
                total, ply = total + states.rewards, ply + 1
            points.append(total[jnp.arange(len(total)), starts.current_player ^ side])
        return (1 + np.concatenate(points)) / 2
