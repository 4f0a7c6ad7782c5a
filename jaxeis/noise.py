"""What a game's `step` takes as its third argument, and how each kind is drawn."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .seeds import Seed, normal, unit


@dataclasses.dataclass(frozen=True)
class Key:
    """`step` gets a PRNG key. Any simulator fits, but its draws cannot be stratified."""

    def draw(self, seed: Seed, index: Array, count: Any) -> Array:
        return seed.fork(index).key()


@dataclasses.dataclass(frozen=True)
class Uniform:
    """`step` gets an array of this shape, uniform on (0, 1)."""

    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        sizes = np.atleast_1d(self.shape).tolist()
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"The noise's shape must hold positive ints, not {self.shape!r}.")
        object.__setattr__(self, "shape", tuple(sizes))

    def draw(self, seed: Seed, index: Array, count: Any) -> Array:
        """Draw `index` of `count`. One draw is independent; several fill the space evenly.

        The first coordinate is stratified. The others follow randomly shifted Kronecker
        sequences, which keeps the mean over the draws unbiased.
        """
        return self.lattice_point(seed, index, count, seed.uniform(index))

    def lattice_point(self, seed: Seed, index: Array, count: Any, shift: Any) -> Array:
        """A uniform draw whose first coordinate lies a share `shift` across stratum `index`."""
        first = jnp.minimum((index + shift) / count, 1 - 2.0**-24)
        others = math.prod(self.shape) - 1
        if not others:
            return first.reshape(self.shape)
        shifts = seed.bits(~np.arange(others, dtype=np.uint32))
        rest = unit(jnp.asarray(index).astype(jnp.uint32) * _strides(others) + shifts)
        return jnp.concatenate([first[None], rest]).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Normal(Uniform):
    """`step` gets an array of this shape, standard normal."""

    def draw(self, seed: Seed, index: Array, count: Any) -> Array:
        return normal(super().draw(seed, index, count))


def _strides(count: int) -> np.ndarray:
    """Rationally independent fractions of 2**32: the golden ratio, then roots of primes."""
    roots, n = [(math.sqrt(5) - 1) / 2], 1
    while len(roots) < count:
        n += 1
        # A stride near a whole number would leave a short run of draws bunched together.
        if n != 5 and 0.2 < math.sqrt(n) % 1 < 0.8 and all(n % k for k in range(2, n)):
            roots.append(math.sqrt(n) % 1)
    return (np.array(roots) * 2**32).astype(np.uint32)


@dataclasses.dataclass(frozen=True)
class Choice:
    """`step` gets the index of one of K outcomes, over which searches can sum exactly.

    `probabilities` is K, for equally likely outcomes; a list of K probabilities; or a function
    `(state, action)` or `(game, state, action)` that returns them. So `@Choice` can decorate a
    method named `noise`.
    """

    probabilities: Any

    def __post_init__(self) -> None:
        given = self.probabilities
        if callable(given):
            return
        values = np.asarray(given, float)
        if isinstance(given, int | np.integer) and given > 0:
            values = np.full(given, 1 / given)
        if values.ndim != 1 or not (values >= 0).all() or abs(values.sum() - 1) > 1e-5:
            raise ValueError(
                f"Choice needs a number of outcomes, or probabilities that sum to 1, not {given!r} "
                f"(a sum of {values.sum():g})."
            )
        object.__setattr__(self, "probabilities", tuple(values.tolist()))

    def draw(self, seed: Seed, index: Array, count: Any) -> Array:
        return Uniform().draw(seed, index, count)

    def weights(self, game: Any, state: Any, action: Array) -> Array:
        """The probabilities [K] of the outcomes."""
        if not callable(self.probabilities):
            return jnp.asarray(self.probabilities, float)
        function: Callable[..., Any] = self.probabilities
        arguments = (game, state, action)[-len(inspect.signature(function).parameters) :]
        weights = jnp.asarray(function(*arguments), float)
        if weights.ndim != 1:
            raise ValueError(f"Choice's function returned shape {weights.shape}; return a vector.")
        return weights


Noise = Key | Uniform | Choice | None
