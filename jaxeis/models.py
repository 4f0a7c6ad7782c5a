"""Model classes. `init` fits one to data by likelihood, and what it returns is a `Game`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import backup, rules
from .core import Game, State, Wrapper
from .data import LoggedGame, Transitions
from .noise import Choice
from .seeds import Seed, pick
from .struct import Struct, check_count, check_range, is_concrete

MAX_STATES = 2048  # a discrete model's probabilities are a dense table


class Learned(Wrapper):
    """A fitted model. It takes all but its dynamics and rewards from the game `source`.

    `params` are what the losses train. `known` is None, or the true reward function.
    """

    params: Any
    known: Any

    value_bound = math.inf  # learned rewards need not keep to the source's

    def q(self, seeds: Seed, value: Any, states: State, mesh: Any) -> Array:
        """Q [N, A] at states [N], one step ahead of `value`."""
        raise NotImplementedError


class Draws(NamedTuple):
    """A function of the next state under a model, at N transitions.

    Attributes:
        values: At m samples, [N, m, ...]; or the exact expectations, [N, ...].
        ratios: [N, m], equal to 1. They carry the gradient of samples that cannot.
    """

    values: Array
    ratios: Array | None = None


class Model(Struct):
    """How a model is trained at each iteration.

    Attributes:
        steps, batch_size: Minibatches for each refit, and their size.
        learning_rate: The peak rate of the default optimiser, Adam with a cosine decay.
        optimizer: Your own Optax optimiser.
        samples: Virtual samples for each transition; None takes exact expectations.
    """

    steps: int = dataclasses.field(default=100, kw_only=True)
    batch_size: int = dataclasses.field(default=128, kw_only=True)
    learning_rate: float = dataclasses.field(default=3e-3, kw_only=True)
    optimizer: Any = dataclasses.field(default=None, kw_only=True)
    samples: int | None = dataclasses.field(default=4, kw_only=True)

    def _validate(self) -> None:
        check_count(self, "steps", "batch_size", *["samples"] * (self.samples is not None))
        check_range(self, "learning_rate")

    def init(self, key: Array, game: Game, data: Transitions, rewards: Any = None) -> Any:
        """The model of greatest likelihood. `rewards(state, action)` is the reward, if known."""
        raise NotImplementedError

    def observe(self, key: Array, learned: Any, data: Transitions) -> Any:
        """Refit what the losses leave alone, such as the rewards, to new data."""
        raise NotImplementedError


class DiscreteGame(Learned):
    """A model over the states 0 to S - 1; state S is the ending.

    `params` holds logits [S, A, S + 1], or the two factors' logits [S, A, k] and [k, S + 1].
    """

    rewards: Array

    def probabilities(self) -> Array:
        """[S, A, S + 1]."""
        return self._mixed(self.params[0])

    def _mixed(self, logits: Array) -> Array:
        first = jax.nn.softmax(logits)
        if len(self.params) == 1:
            return first
        return jnp.matmul(first, jax.nn.softmax(self.params[1]), precision="highest")

    @Choice
    def noise(self, state: Array, action: Array) -> Array:
        return self._mixed(self.params[0][state, action])

    def step(self, state: Array, action: Array, noise: Array) -> tuple[Array, Array]:
        return noise, self.known(state, action) if self.known else self.rewards[state, action]

    def terminal(self, state: Array) -> Array:
        return (state == len(self.rewards)) | self.source.terminal(state)

    def _states(self, count: int) -> Array:
        return jnp.arange(count, dtype=rules.state_spec(self.source).dtype)

    def q(self, seeds: Seed, value: Any, states: Array, mesh: Any) -> Array:
        size = len(self.rewards)
        table, unused = value(self._states(size + 1)), Seed(seeds.low[0], seeds.high[0])
        every = jax.vmap(
            lambda x: backup.action_values(self, lambda y: table[y], x, unused, size + 1)
        )
        return every(self._states(size))[states]

    def observed(self, data: Transitions) -> Array:
        return jnp.where(data.ended, len(self.rewards), data.next_state)

    def counted(self, data: Transitions) -> Array:
        """The transitions [N] that the losses should see."""
        return jnp.ones_like(data.ended)

    def log_probability(self, data: Transitions) -> Array:
        return jnp.log(self.probabilities() + 1e-12)[data.state, data.action, self.observed(data)]

    def draw(
        self, seeds: Seed, function: Callable[[State], Array], data: Transitions, m: Any
    ) -> Draws:
        table = jax.vmap(function)(self._states(len(self.rewards) + 1))
        if m is None:
            expected = jnp.matmul(self.probabilities(), table, precision="highest")
            return Draws(expected[data.state, data.action])
        chances = self.probabilities()[data.state, data.action]
        uniform = jax.vmap(lambda seed: seed.uniform(jnp.arange(m)))(seeds)
        drawn = jax.vmap(jax.vmap(pick, (None, 0)))(chances, uniform)
        chosen = jnp.take_along_axis(chances, drawn, 1)
        return Draws(table[drawn], chosen / jax.lax.stop_gradient(chosen))


class TabularModel(Model):
    """Any transition probabilities over integer states. It starts as the empirical model.

    Attributes:
        states: How many; needed unless the game is a `TabularGame` or a `LoggedGame`.
    """

    states: int | None = dataclasses.field(default=None, kw_only=True)
    steps: int = dataclasses.field(default=30, kw_only=True)
    batch_size: int = dataclasses.field(default=2**16, kw_only=True)
    learning_rate: float = dataclasses.field(default=0.01, kw_only=True)
    samples: int | None = dataclasses.field(default=None, kw_only=True)

    def size(self, game: Game, data: Transitions | None = None) -> int:
        """The number of states, checked against the game and the data."""
        spec, size = rules.state_spec(game), self.states or getattr(game, "num_states", None)
        name = type(self).__name__
        if getattr(spec, "shape", None) != () or spec.dtype.kind not in "iu":
            raise TypeError(f"{name} needs states that are indices; use a Gaussian model.")
        if data is not None and is_concrete(data):
            seen = np.concatenate([data.state, data.next_state[~data.ended]])
            size = size or (int(seen.max()) + 1 if isinstance(game, LoggedGame) else None)
            if size and (seen.min() < 0 or seen.max() >= size):
                raise ValueError(f"The data holds states outside 0 to {size - 1}.")
        if size is None or size > MAX_STATES:
            raise ValueError(f"{name} needs states=, at most {MAX_STATES}; got {size}.")
        return size

    def init(self, key: Array, game: Game, data: Transitions, rewards: Any = None) -> DiscreteGame:
        size = self.size(game, data)
        blank = DiscreteGame(game, (), rewards, jnp.zeros((size, game.num_actions)))
        counts = jnp.zeros((size, game.num_actions, size + 1))
        counts = counts.at[data.state, data.action, blank.observed(data)].add(1)
        # An action that was never tried leads anywhere that any other did.
        counts += 1e-4 * (counts.sum((0, 1), keepdims=True) + 1e-3) / counts.sum()
        return self.observe(key, blank.replace(params=self._factor(key, counts)), data)

    def _factor(self, key: Array, counts: Array) -> tuple[Array, ...]:
        return (jnp.log(counts),)

    def observe(self, key: Array, learned: DiscreteGame, data: Transitions) -> DiscreteGame:
        at = jnp.zeros_like(learned.rewards).at[data.state, data.action]
        mean = data.reward.mean()
        return learned.replace(
            rewards=mean + at.add(data.reward - mean) / jnp.maximum(at.add(1), 1)
        )


class LowRankModel(TabularModel):
    """Transitions of at most this rank: each action mixes `rank` shared distributions."""

    rank: int
    steps: int = dataclasses.field(default=60, kw_only=True)
    learning_rate: float = dataclasses.field(default=0.15, kw_only=True)

    def _validate(self) -> None:
        super()._validate()
        check_count(self, "rank")

    def _factor(self, key: Array, counts: Array) -> tuple[Array, ...]:
        """Expectation-maximisation, from a split of the states into `rank` runs."""
        rows = counts.reshape(-1, counts.shape[2])
        reached = rows.sum(0) > 0.5
        run = (jnp.cumsum(reached) - 1) * jnp.minimum(self.rank, reached.sum()) // reached.sum()
        jitter = jax.random.uniform(key, (self.rank, len(run)))
        bases = (run[None] == jnp.arange(self.rank)[:, None]) + 0.01 / len(run) * jitter

        def normal(x: Array, floor: float = 0.0) -> Array:
            return x / x.sum(1, keepdims=True) + floor / x.shape[1]

        def improve(_: int, factors: Any) -> Any:
            mix, bases = factors
            with jax.default_matmul_precision("highest"):  # a GPU's default is TF32
                ratio = rows / (mix @ bases + 1e-20)
                return normal(mix * (ratio @ bases.T), 1e-6), normal(bases * (mix.T @ ratio), 1e-6)

        start = normal(jnp.ones((len(rows), self.rank))), normal(bases)
        mix, bases = jax.lax.fori_loop(0, 100, improve, start)
        # Saturated logits would leave the value-aware losses no gradient.
        return jnp.log(normal(mix, 1e-3)).reshape(*counts.shape[:2], -1), jnp.log(
            normal(bases, 1e-3)
        )
