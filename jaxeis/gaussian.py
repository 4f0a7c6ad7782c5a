"""Gaussian models of continuous states."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from . import backup, batch, rules
from .core import Game, State, flatten, overrides
from .data import Transitions
from .losses import likelihood_loss
from .models import Draws, Learned, Model
from .noise import Normal
from .regress import moments, standardiser
from .seeds import Seed, normal, split
from .struct import Struct, check_count
from .train import Network, descend

ENDED = 1e30  # every coordinate of the state that follows a predicted ending
WIDTH = 8  # stratified draws for a Q target


class Frame(Struct):
    """Scales taken from the data. With P players and a flat state [D]:

    Attributes:
        shift, factor: Standardise the features.
        slope, offset, scale: [P, D]. The next state is slope * state + offset + scale * output.
        low, high: [P, D], the box in which each player's states were seen.
        reward: Its mean and scale, [2].
    """

    shift: Array
    factor: Array
    slope: Array
    offset: Array
    scale: Array
    low: Array
    high: Array
    reward: Array


def _players(game: Game) -> int:
    """Unlike `rules.sides`, two even with `mover_view`: the model predicts the state itself."""
    return 1 + overrides(game, "maximizer")


def _side(game: Game, state: State) -> Array:
    return 1 - rules.maximizer(game, state).astype(jnp.int32)


class GaussianGame(Learned):
    """A model whose next state is Gaussian, clipped to where its player's states were seen.

    `params` holds the dynamics network and log deviations [A, P, D]. `extras` predicts, for each
    action, the reward, and the odds that each player moves next or that the game ends.
    """

    extras: Network
    frame: Frame

    noise = property(lambda self: Normal(self.frame.low.shape[1] + 1))

    def _inputs(self, state: State) -> Array:
        x = (rules.features(self, state) - self.frame.shift) * self.frame.factor
        if len(self.frame.low) == 1:
            return x
        return jnp.append(x, backup.sign(rules.maximizer(self, state)).astype(float))

    def aside(self, state: State, action: Array) -> tuple[Array, Array]:
        """The standardised reward, and the logits [P + 1] of who moves next."""
        output = self.extras(self._inputs(state)).reshape(self.num_actions, -1)
        output = jnp.where(jnp.arange(len(output))[:, None] == action, output, 0).sum(0)
        return output[0], output[1:]

    def gaussian(self, state: State, action: Array, side: Array) -> tuple[Array, Array]:
        """The mean and the deviation [D] of the flat next state, if player `side` moves next."""
        (network, spreads), frame = self.params, self.frame
        chosen = (jnp.arange(self.num_actions) == action).astype(float)
        output = network(jnp.concatenate([self._inputs(state), 2 * chosen])).reshape(
            frame.low.shape
        )
        spread = jnp.exp(jnp.clip(jnp.tensordot(chosen, spreads, 1, precision="highest"), -6, 2))
        mean = frame.slope * flatten(state)[None] + frame.offset + frame.scale * output
        return batch.pick_row(mean, side), batch.pick_row(frame.scale * spread, side)

    def _sample(self, mean: Array, deviation: Array, side: Array, noise: Array) -> Array:
        low, high = (batch.pick_row(end, side) for end in (self.frame.low, self.frame.high))
        return jnp.clip(mean + deviation * noise, low, high)

    def step(self, state: State, action: Array, noise: Array) -> tuple[State, Array]:
        reward, logits = self.aside(state, action)
        odds = jnp.cumsum(jax.nn.softmax(logits))[:-1]
        outcome = (jax.scipy.special.ndtr(noise[-1]) > odds).sum()
        side = jnp.minimum(outcome, len(odds) - 1)
        flat = self._sample(*self.gaussian(state, action, side), side, noise[:-1])
        if not overrides(self.source, "terminal"):
            flat = jnp.where(outcome == len(odds), ENDED, flat)
        reward = self.frame.reward[0] + self.frame.reward[1] * reward
        return rules.unflatten(self.source, flat), self.known(
            state, action
        ) if self.known else reward

    def terminal(self, state: State) -> Array:
        if overrides(self.source, "terminal"):
            return self.source.terminal(state)
        return flatten(state).max() >= ENDED / 2

    def q(self, seeds: Seed, value: Any, states: State, mesh: Any) -> Array:
        def one(item: Any, game: Game, value: Any) -> Array:
            return backup.action_values(game, value.one, item[0], item[1], WIDTH)

        q = batch.map_states(one, (states, seeds), seeds.low.shape, mesh, (self, value))
        return batch.gather(q, mesh)

    def counted(self, data: Transitions) -> Array:
        """The transitions [N] that the losses should see: a learned ending has no next state."""
        return ~data.ended | overrides(self.source, "terminal")

    def moments(self, data: Transitions) -> tuple[Array, Array, Array]:
        """The means and deviations [N, D], given who really moved next; and those players [N]."""
        side = jax.vmap(lambda state: _side(self.source, state))(data.next_state)
        return *jax.vmap(self.gaussian)(data.state, data.action, side), side

    def log_probability(self, data: Transitions) -> Array:
        """[N]. On an edge of the box, it is the mass that clipping puts there."""
        (mean, deviation, side), after = self.moments(data), jax.vmap(flatten)(data.next_state)
        low, high = (end[side] for end in (self.frame.low, self.frame.high))
        gaps, edge = (after - mean) / deviation, 1.0 * (after >= high) - (after <= low)
        inside = -(gaps**2 / 2 + jnp.log(deviation))
        # Far in the tail the gradient of `log_ndtr` cancels, so a parabola continues it.
        near, far = jnp.maximum(-edge * gaps, -10), jnp.minimum(-edge * gaps, -10)
        beyond = jax.scipy.special.log_ndtr(near) - (far**2 - 100) / 2
        return jnp.where(edge == 0, inside, beyond).sum(1)

    def draw(
        self, seeds: Seed, function: Callable[[State], Array], data: Transitions, m: Any
    ) -> Draws:
        def one(mean: Array, deviation: Array, side: Array, seed: Seed) -> Array:
            noise = normal(seed.uniform(jnp.arange(m * len(mean))))

            def sample(noise: Array) -> Array:
                return function(
                    rules.unflatten(self.source, self._sample(mean, deviation, side, noise))
                )

            return jax.vmap(sample)(noise.reshape(m, -1))

        return Draws(jax.vmap(one)(*self.moments(data), seeds))


class _Schedule(NamedTuple):
    steps: int
    batch_size: int
    learning_rate: Any
    optimizer: Any = None


class _Gaussian(Model):
    """Attributes:
    warmup: Minibatches of the first fit, by likelihood, and of the first fit of the rewards.
    """

    warmup: int = dataclasses.field(default=1000, kw_only=True)

    def _validate(self) -> None:
        super()._validate()
        check_count(self, "warmup", "samples")

    def _network(self, key: Array, inputs: int, outputs: int) -> Network:
        raise NotImplementedError

    def init(self, key: Array, game: Game, data: Transitions, rewards: Any = None) -> GaussianGame:
        if not any(x.dtype.kind == "f" for x in jax.tree.leaves(rules.state_spec(game))):
            raise TypeError(
                f"{type(self).__name__} needs real-valued states; use TabularModel or LowRankModel."
            )
        keys, frame = split(key, 4), _frame(game, data)
        players, size = frame.low.shape
        inputs = len(frame.shift) + players - 1
        network = self._network(keys[0], inputs + game.num_actions, players * size)
        extras = Network.mlp(keys[1], (inputs, 64, 64, game.num_actions * (players + 2)))
        params = network, jnp.zeros((game.num_actions, players, size))
        learned = GaussianGame(game, params, rewards, extras, frame)
        schedule = _Schedule(self.warmup, self.batch_size, 1e-2)

        def loss(params: Any, rows: Array, _: Seed) -> Array:
            part = batch.take(data, rows)
            logs = learned.replace(params=params).log_probability(part)
            return likelihood_loss(jnp.where(learned.counted(part), logs, 0))

        learned = learned.replace(params=descend(keys[2], loss, params, len(data.action), schedule))
        return _fit_extras(keys[3], learned, data, schedule)

    def observe(self, key: Array, learned: GaussianGame, data: Transitions) -> GaussianGame:
        old, new = learned.frame, _frame(learned.source, data)
        frame = old.replace(low=jnp.minimum(old.low, new.low), high=jnp.maximum(old.high, new.high))
        return _fit_extras(key, learned.replace(frame=frame), data, self)


def _frame(game: Game, data: Transitions) -> Frame:
    before, after = (jax.vmap(flatten)(x) for x in (data.state, data.next_state))
    sides = [jax.vmap(lambda x: _side(game, x))(x) for x in (data.state, data.next_state)]
    kept = ~data.ended | overrides(game, "terminal")

    def of_player(side: int) -> tuple[Array, ...]:
        own = kept & (sides[1] == side)
        own |= ~own.any()
        weights = jnp.broadcast_to(own[:, None], after.shape).astype(float)
        (x, x_scale), (y, y_scale) = moments(before, weights), moments(after, weights)
        covariance = moments((before - x[None]) * (after - y[None]), weights)[0]
        slope = jnp.where(x_scale > 0, covariance / jnp.maximum(x_scale, 1e-15) ** 2, 0)
        offset, scale = moments(after - slope[None] * before, weights)
        seen, counts = jnp.concatenate([before, after]), jnp.concatenate([sides[0] == side, own])
        low, high = (
            f(seen, 0, where=counts[:, None], initial=x)
            for f, x in ((jnp.min, jnp.inf), (jnp.max, -jnp.inf))
        )
        return slope, offset, jnp.maximum(scale, 1e-4 * y_scale + 1e-6), low, high

    players = zip(*map(of_player, range(_players(game))), strict=True)
    slope, offset, scale, low, high = map(jnp.stack, players)
    shift, factor = standardiser(jax.vmap(lambda x: rules.features(game, x))(data.state))
    return Frame(
        shift,
        factor,
        slope,
        offset,
        scale,
        low,
        high,
        jnp.concatenate(moments(data.reward[:, None])),
    )


def _fit_extras(
    key: Array, learned: GaussianGame, data: Transitions, schedule: Any
) -> GaussianGame:
    game, (mean, scale) = learned.source, learned.frame.reward
    rewards = (data.reward - mean) / jnp.where(scale > 0, scale, 1)
    sides = jax.vmap(lambda state: _side(game, state))(data.next_state)
    outcomes = jnp.where(learned.counted(data), sides, _players(game))

    def loss(extras: Network, rows: Array, _: Seed) -> Array:
        part = batch.take(data, rows)
        reward, logits = jax.vmap(learned.replace(extras=extras).aside)(part.state, part.action)
        logs = jnp.take_along_axis(jax.nn.log_softmax(logits), outcomes[rows, None], 1)
        return ((reward - rewards[rows]) ** 2).mean() + likelihood_loss(logs)

    return learned.replace(extras=descend(key, loss, learned.extras, len(rewards), schedule))


class LinearGaussian(_Gaussian):
    """A next state that is linear in the features, with an offset for each action.

    Attributes:
        rank: Of the linear map, beside each coordinate's own persistence. Default: full.
    """

    rank: int | None = None

    def _validate(self) -> None:
        super()._validate()
        check_count(self, *["rank"] * (self.rank is not None))

    def _network(self, key: Array, inputs: int, outputs: int) -> Network:
        sizes = (inputs, outputs) if self.rank is None else (inputs, self.rank, outputs)
        return Network.mlp(key, sizes, linear=True)


class NeuralGaussian(_Gaussian):
    """A next state whose mean is a perceptron with these hidden layers."""

    hidden: tuple[int, ...] = (64, 64)

    def __post_init__(self) -> None:
        vars(self)["hidden"] = tuple(map(int, self.hidden))

    def _network(self, key: Array, inputs: int, outputs: int) -> Network:
        return Network.mlp(key, (inputs, *self.hidden, outputs))
