"""Weighted draws that look for rare events on purpose, and still give unbiased means."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from . import rules
from .backup import Branches, Successor
from .core import Game, State
from .noise import Choice, Normal, Uniform
from .seeds import Seed, normal, pick

MAX_EXACT = 256  # `Choice` noise with more outcomes is sampled
TAIL = 5.3  # deviations: the chance beyond, 6e-8, is the least that float32 can tell from 1
MEAN_SQUARE = 1.5  # of the weights, which is what the wider draws may cost in variance


def exact_outcomes(game: Game) -> int | None:
    """The number of outcomes, if they are few enough to sum."""
    branches = Branches.of(game, MAX_EXACT)
    return branches.count if branches.exact else None


class Quadrature(NamedTuple):
    """An expectation over successors by `count` weighted draws, or by an exact sum.

    `Normal` and `Uniform` noise is drawn from a wider normal on a shifted lattice. That reaches
    far into both tails, and converges faster than strata do. A `Choice` with too many outcomes to
    sum is drawn half by its probabilities and half evenly. `boost` 0 gives natural draws instead.
    """

    count: Any
    exact: bool
    boost: Any = 1.0

    @staticmethod
    def of(game: Game, width: Any) -> "Quadrature":
        outcomes = exact_outcomes(game)
        return Quadrature(outcomes, True) if outcomes else Quadrature(width, False)

    def draw(self, game: Game, seed: Seed, index: Array, shift: Any = None) -> tuple[Any, Any]:
        """Branch `index`'s randomness, and its likelihood ratio. `shift` fixes the lattice."""
        noise = game.noise
        if self.exact or noise is None:
            return index, 1.0
        if not isinstance(noise, Uniform | Choice):
            return noise.draw(seed, index, self.count), 1.0
        shift = seed.uniform() if shift is None else shift
        if isinstance(noise, Choice):
            return Uniform().lattice_point(seed, index, self.count, shift), 1.0
        size = math.prod(noise.shape)
        # In more dimensions a lattice is coarse, so its second half mirrors its first.
        half = self.count if size == 1 else (self.count + 1) // 2
        mirrored = index >= half
        x = normal(noise.lattice_point(seed, index - mirrored * half, half, shift))
        share = MEAN_SQUARE ** (1 / size)
        scale = 1 + self.boost * (math.sqrt(share**2 + share * math.sqrt(share**2 - 1)) - 1)
        ratio = jnp.exp((jnp.log(scale) - (scale**2 - 1) * x**2 / 2).sum())
        z = jnp.clip(jnp.where(mirrored, -scale, scale) * x, -TAIL, TAIL)
        return z if isinstance(noise, Normal) else jax.scipy.special.ndtr(z), ratio

    def follow(self, game: Game, state: State, action: Array, draw: Any) -> Successor:
        """Simulate one branch. The weights sum to 1 on average."""
        (noise, ratio), sampled = draw, isinstance(game.noise, Choice) and not self.exact
        after = Branches(self.count, self.exact or sampled)
        if not sampled:
            found = after.follow(game, state, action, noise)
            return found._replace(weight=found.weight * ratio)
        chances = rules.chances(game, state, action)
        even = (chances > 0) / (chances > 0).sum()
        proposal = chances + self.boost * (even - chances) / 2
        outcome = pick(proposal, noise)
        found = after.follow(game, state, action, outcome)
        return found._replace(weight=found.weight / (proposal[outcome] * self.count))
