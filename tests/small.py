"""Small games shared by the tests. Equal shapes let the cases share compiled code."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxeis

STATES = 6


class Maze(jaxeis.Game):
    """A deterministic game on six states, given by tables."""

    after: jax.Array
    rewards: jax.Array
    movers: jax.Array
    allowed: jax.Array
    ends: jax.Array
    discount: float
    num_actions = 2
    noise = None

    def step(self, state, action, noise):
        return self.after[state, action], self.rewards[state, action]

    def maximizer(self, state):
        return self.movers[state]

    def legal(self, state):
        return self.allowed[state]

    def terminal(self, state):
        return self.ends[state]

    def sample_state(self, key):
        return jax.random.randint(key, (), 0, STATES, jnp.int32)


def maze(moves, discount, minimizers=(), illegal=None):
    """`moves` maps a state to its (next, reward) pairs; other states are terminal, and pay NaN."""
    after, rewards = np.zeros((STATES, 2), np.int32), np.full((STATES, 2), np.nan)
    allowed, ends = np.ones((STATES, 2), bool), np.ones(STATES, bool)
    for state, pairs in moves.items():
        after[state], rewards[state] = zip(*(pairs * 2)[:2], strict=True)
        ends[state] = False
    if illegal is not None:
        allowed[illegal] = False
    return Maze(after, rewards, ~np.isin(range(STATES), minimizers), allowed, ends, discount)


class Dense(jaxeis.Game):
    """The tables of `oracles.random_tables`, as a user would write them."""

    p: jax.Array
    rewards: jax.Array
    discount: float
    movers: jax.Array
    allowed: jax.Array
    ends: jax.Array
    num_actions = 3
    noise = jaxeis.Choice(lambda game, state, action: game.p[state, action])
    maximizer, legal, terminal = Maze.maximizer, Maze.legal, Maze.terminal
    sample_state = Maze.sample_state

    def step(self, state, action, noise):
        return noise, self.rewards[state, action]


def table(values):
    """A value function whose numbers are traced."""
    return jax.tree_util.Partial(_look_up, jnp.asarray(values, float))


def _look_up(values, state):
    return values[state]


class Drift(jaxeis.Game):
    """x' = gain * x + push + noise, with reward -x². Nothing keeps it in the sampled [-1, 1]."""

    gain: float = 0.5
    push: float = 0.0
    std: float = 0.0
    discount: float = 0.5
    num_actions = 1
    noise = jaxeis.Normal()

    def step(self, state, action, noise):
        return self.gain * state + self.push + self.std * noise, -(state**2)

    def sample_state(self, key):
        return jax.random.uniform(key, minval=-1, maxval=1)


def game_of(step, noise=None, discount=0.9, actions=2, sample=jax.random.uniform, **methods):
    """A game from plain functions: `step(state, action, noise)`, and others of one state."""
    body = {
        name: staticmethod(f)
        for name, f in (methods | {"step": step, "sample_state": sample}).items()
    }
    return type("Made", (jaxeis.Game,), body | {"num_actions": actions, "noise": noise})(
        discount=discount
    )


def american_put():
    """Longstaff and Schwartz's first option. A state is (date, price), and action 1 exercises."""

    def step(state, action, z):
        date, price = state
        after = price * jnp.exp((0.06 - 0.2**2 / 2) / 50 + 0.2 * z / 50**0.5)
        return (jnp.where(action == 1, 51, date + 1), after), action * jnp.maximum(40 - price, 0)

    def sample(key):
        u = jax.random.uniform(key, (2,))
        return (51 * u[0]).astype(jnp.int32), 20 + 40 * u[1]

    return game_of(
        step, jaxeis.Normal(), np.exp(-0.06 / 50), 2, sample, terminal=lambda s: s[0] > 50
    )
