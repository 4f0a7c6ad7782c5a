"""Neural regression of values and policies."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import rules
from .backup import WORST
from .core import Game, State
from .lattice import view
from .regress import Examples, moments, standardiser, viewed
from .seeds import Seed, split
from .struct import Struct, check_count, check_range
from .train import EXAMPLES, Network, descend

CALIBRATION = 8192  # examples at most for BatchNorm's statistics: a 1% error, in bounded memory


class Neural(Struct):
    """A network with value and policy heads. Each fit starts from the last one's weights.

    Inputs and value targets are standardised. The loss is the squared error plus the
    cross-entropy over the legal actions.

    Attributes:
        network: Your own `flax.nnx.Module`, from one feature vector to (value, logits), or to a
            value alone. Each player gets a copy, unless the game has `mover_view`. BatchNorm
            trains on each minibatch's statistics, and then keeps those of the fit's examples.
        optimizer: Your own Optax optimiser, restarted for each fit. Reuse one object: equal
            optimisers compare unequal, and recompile.
        hidden: The layer sizes of the default network, one perceptron for each head.
        steps: Minibatches in each fit.
        batch_size: Examples in a minibatch.
        learning_rate: The peak rate of the default optimiser, Adam with a cosine decay.
    """

    network: Any = None
    optimizer: Any = None
    hidden: tuple[int, ...] = (64, 64)
    steps: int = 200
    batch_size: int = 128
    learning_rate: float = 3e-3

    def __post_init__(self) -> None:
        vars(self)["hidden"] = tuple(map(int, self.hidden))
        if not isinstance(self.network, Network | None):
            vars(self)["network"] = Network.of(self.network)

    def _validate(self) -> None:
        check_count(self, "steps", "batch_size")
        check_range(self, "learning_rate")

    def init(self, key: Array, game: Game, pilot: State, like: Examples) -> "Heads":
        shift, factor = standardiser(jax.vmap(lambda state: view(game, state)[1])(pilot))
        if self.network is None:
            inputs = len(shift) + rules.sides(game) - 1
            outputs = [like.values.shape[1], game.num_actions][: 1 + (like.policy is not None)]
            networks = tuple(
                Network.mlp(key, (inputs, *self.hidden, size))
                for key, size in zip(split(key, len(outputs)), outputs, strict=True)
            )
        else:
            networks = (self.network,) * rules.sides(game)
        zeros = jnp.zeros(like.values.shape[1])
        return Heads(networks, shift, factor, zeros, zeros, self.network is not None)

    def fit(self, key: Array, game: Game, model: "Heads", examples: Examples) -> "Heads":
        side, x, values = viewed(game, examples)
        weights = examples.weights / jnp.maximum(examples.weights.mean(), 1e-30)
        # One scale for all columns, so that differences between actions keep their weight.
        mean, scale = moments(values.reshape(-1, 1), weights.reshape(-1, 1))
        targets = jnp.where(weights > 0, values - mean[0], 0) / jnp.where(scale > 0, scale, 1)[0]
        legal = jax.vmap(lambda state: rules.legal(game, state))(examples.states)
        x, seed = jax.vmap(model.standardise)(x), Seed.of(key)
        apart = model.users and len(model.networks) == 2
        own = [_own_rows(seed, side == player) for player in (False, True)] if apart else []

        def inputs(rows: Array) -> list[Array]:
            """What each network sees [n, D]. BatchNorm must not see the other player's states."""
            return [x[mine[rows]] for mine in own] or [x[rows]] * len(model.networks)

        def with_params(params: Any) -> Heads:
            pairs = zip(model.networks, params, strict=True)
            return model.replace(networks=tuple(net.replace(params=p) for net, p in pairs))

        def loss(params: Any, rows: Array, _: Seed) -> Array:
            heads = with_params(params)
            apply = functools.partial(heads.apply, game, training=True)
            guess, logits = jax.vmap(apply, axis_name=EXAMPLES)(side[rows], inputs(rows))
            total = (weights[rows] * (guess - targets[rows]) ** 2).mean()
            if examples.policy is None:
                return total
            counted = legal[rows] & (weights[rows].max(1, keepdims=True) > 0)
            log_policy = jax.nn.log_softmax(jnp.where(legal[rows], logits, -WORST))
            wanted = jnp.where(counted, examples.policy[rows], 0)
            return total - (wanted * log_policy).sum(1).mean()

        params = descend(key, loss, [net.params for net in model.networks], len(x), self)
        ones = jnp.ones_like(model.mean)
        rows = jnp.arange(min(len(x), CALIBRATION))
        if len(x) > CALIBRATION:  # at random, since examples may come in order
            rows = seed.bits(rows) % len(x)
        networks = tuple(map(Network.calibrated, with_params(params).networks, inputs(rows)))
        return model.replace(networks=networks, mean=mean * ones, scale=scale * ones)


def _own_rows(seed: Seed, mine: Array) -> Array:
    """Each row's index [N] where `mine` [N] holds; elsewhere that of a random row where it does."""
    rows, count = jnp.arange(len(mine)), jnp.maximum(mine.sum(), 1).astype(jnp.uint32)
    return jnp.where(mine, rows, jnp.flatnonzero(mine, size=len(mine))[seed.bits(~rows) % count])


class Heads(Struct):
    """A fitted `Neural`. `networks` holds the user's for each player, or ours for each head."""

    networks: tuple[Network, ...]
    shift: Array
    factor: Array
    mean: Array
    scale: Array
    users: bool

    def standardise(self, x: Array) -> Array:
        return (x - self.shift) * self.factor

    def raw(self, game: Game, side: Array, x: Array) -> tuple[Array, Array]:
        """Standardised values [K] and logits [A], at standardised features."""
        return self.apply(game, side, [x] * len(self.networks))

    def apply(
        self, game: Game, side: Array, inputs: list[Array], training: bool = False
    ) -> tuple[Array, Array]:
        """`raw`, with features [D] for each network."""
        flat = jnp.zeros(game.num_actions)
        if not self.users and len(self.networks[0].params[0]) > len(self.shift):  # takes the side
            inputs = [jnp.append(x, jnp.where(side, -1, 1).astype(x.dtype)) for x in inputs]
        outputs = [net(x, training) for net, x in zip(self.networks, inputs, strict=True)]
        if not self.users:
            return outputs[0], outputs[1] if len(outputs) == 2 else flat
        output = jax.tree.map(lambda a, b: jnp.where(side, b, a), outputs[0], outputs[-1])
        values, logits = output if isinstance(output, tuple) else (output, flat)
        if values.size != self.mean.size or logits.size != flat.size:
            raise TypeError(
                f"The network returned {rules.describe(output)}; return {self.mean.size} "
                f"value(s), or those and {flat.size} logits as a pair."
            )
        return values.ravel().astype(float), logits.ravel().astype(float)

    def __call__(self, game: Game, state: State) -> tuple[Array, Array]:
        side, x, factor = view(game, state)
        values, logits = self.raw(game, side, self.standardise(x))
        return (self.mean + self.scale * values) * factor, logits
