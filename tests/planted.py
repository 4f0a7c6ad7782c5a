"""Random games whose optimal value is known because it was planted.

V* is a sum of cosines, Gaussian bumps and a quadratic, whose mean under Gaussian noise has a
closed form. With any dynamics, and an advantage A whose best is 0, the reward
V*(x) - discount * E V*(x') + A(x, a) has exactly that optimal value, for either player.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri

import jaxeis

NOISES = "none", "choice", "normal", "uniform", "key"
ACTIONS, SHOCKS = 3, 4


class Planted(jaxeis.Game):
    """A state is (x [D], whether the maximizer moves), or x alone with one player."""

    numbers: dict
    kind: str
    players: int
    discount: float
    num_actions = ACTIONS

    @property
    def size(self):
        return len(self.numbers["drift"])

    @property
    def noise(self):
        if self.kind == "choice":
            return jaxeis.Choice(lambda game, state, action: game.numbers["chances"])
        shaped = {"normal": jaxeis.Normal, "uniform": jaxeis.Uniform}
        if self.kind in shaped:  # one more coordinate, for the rare event
            return shaped[self.kind](self.size + 1)
        return jaxeis.Key() if self.kind == "key" else None

    def parts(self, state):
        return state if self.players == 2 else (state, True)

    def mean_value(self, x, first, spread=0.0):
        """E V*(x + spread * standard normal)."""
        n, variance = self.numbers, spread**2
        fading = jnp.exp(-variance * (n["waves"] ** 2).sum(1) / 2)
        waves = (n["amplitudes"] * fading * jnp.cos(n["waves"] @ x + n["phases"])).sum()
        wide = n["widths"] ** 2 + variance
        bumps = n["widths"] / jnp.sqrt(wide) * jnp.exp(-((x[None] - n["centres"]) ** 2) / wide / 2)
        bowl = n["bowl"] * ((x**2).mean() + variance)
        total = waves + (n["heights"] * bumps.prod(1)).sum() + bowl
        return n["level"] + jnp.where(first, total, n["offset"] - total / 2)

    def optimal(self, state):
        return self.mean_value(*self.parts(state))

    def step(self, state, action, noise):
        n, (x, first) = self.numbers, self.parts(state)
        mean = (
            n["memory"] * x + n["drift"] + n["pushes"][action] + n["swirl"] * jnp.sin(2 * x[::-1])
        )
        then = first ^ (action > 0) if self.players == 2 else first
        if self.kind == "none":
            after, luck, later = mean, 0.0, self.mean_value(mean, then)
        elif self.kind == "choice":
            every = mean[None] + n["shocks"]
            after, luck = every[noise], (noise == SHOCKS) - n["chances"][SHOCKS]
            later = n["chances"] @ jax.vmap(self.mean_value, (0, None))(every, then)
        else:
            z = jax.random.normal(noise, (self.size + 1,)) if self.kind == "key" else noise
            z = ndtri(z) if self.kind == "uniform" else z
            rare, chance = z[-1] < n["threshold"], ndtr(n["threshold"])
            after, luck = mean + n["spread"] * z[:-1] + rare * n["leap"], rare - chance
            usual, leapt = (self.mean_value(y, then, n["spread"]) for y in (mean, mean + n["leap"]))
            later = usual + chance * (leapt - usual)
        scores = jnp.sin(n["tastes"] @ x + jnp.arange(ACTIONS))
        advantage = n["stakes"] * (scores[action] - scores.max()) * jnp.where(first, 1, -1)
        reward = self.optimal(state) - self.discount * later + advantage - n["loss"] * luck
        return (after, then) if self.players == 2 else after, reward

    def maximizer(self, state):
        return self.parts(state)[1]

    def features(self, state):
        return self.parts(state)[0]

    def sample_state(self, key):
        u = jax.random.uniform(key, (self.size + 1,), minval=-1, maxval=1)
        return (u[:-1], u[-1] > 0) if self.players == 2 else u[:-1]


class PlantedMDP(Planted):
    maximizer, features = jaxeis.Game.maximizer, jaxeis.Game.features


def planted(seed, size, kind, players=1):
    """A game of this form, with its discount, scales, drift and rare and narrow parts at random."""
    rng = np.random.default_rng(seed)

    def log_uniform(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    def sometimes(value):
        return value * (rng.random() < 0.4)

    scale, spread, chance = log_uniform(0.1, 3), log_uniform(0.02, 0.5), log_uniform(1e-6, 1e-2)
    memory, leap = rng.choice([0, 0.5, 0.8, 0.95]), sometimes(rng.normal(size=size) * 5)
    # The narrow bump covers from a thousandth of the sampled states to a twentieth.
    narrow = log_uniform(1e-3, 0.05) ** (1 / size) / 2
    numbers = {
        "waves": rng.normal(size=(3, size)) * log_uniform(0.5, 3) / size**0.5,
        "amplitudes": scale * rng.normal(size=3) / 3,
        "phases": rng.uniform(0, 6.3, 3),
        "centres": rng.uniform(-0.9, 0.9, (2, size)),
        "widths": np.array([[0.5], [narrow]]),
        "heights": scale * rng.normal(size=2) * [1, sometimes(1)],
        "bowl": sometimes(-scale * rng.random()),
        "level": scale * rng.normal() * 3,
        "offset": scale * rng.normal(),
        "memory": memory,
        "drift": sometimes(rng.normal(size=size)) * (1 - memory),
        "pushes": rng.normal(size=(ACTIONS, size)) * 0.3 * (1 - memory),
        "swirl": 0.2 * (1 - memory),
        "spread": spread,
        "threshold": ndtri(chance),
        "leap": leap,
        "loss": sometimes(scale * log_uniform(0.01, 1) / chance**0.7),
        "shocks": np.vstack([spread * rng.normal(size=(SHOCKS, size)), leap]),
        "chances": np.append(rng.dirichlet(np.ones(SHOCKS)) * (1 - chance), chance),
        "tastes": rng.normal(size=(ACTIONS, size)) * 2 / size**0.5,
        "stakes": scale * log_uniform(0.03, 1),
    }
    numbers = {name: jnp.asarray(x, float) for name, x in numbers.items()}
    discount = rng.choice([0.5, 0.8, 0.9, 0.95, 0.99, 0.999])
    return (Planted if players == 2 else PlantedMDP)(numbers, kind, players, discount)


@jax.jit
def _sampled(game, key):
    states = jax.vmap(game.sample_state)(jax.random.split(key, 2**16))
    x, first = game.parts(states)
    x = x.at[:2].set(game.numbers["centres"])  # the tops of the bumps
    x = x.at[-1024:].set(jnp.sign(x[-1024:]))  # corners, where a fit is at its worst
    states = (x, first) if game.players == 2 else x
    return states, jax.vmap(game.optimal)(states)


def true_error(game, value):
    """The largest gap to V*, over 65,536 states: sampled ones, corners and the bumps' tops."""
    states, optimal = _sampled(game, jax.random.key(99))
    return float(abs(value(states) - optimal).max())
