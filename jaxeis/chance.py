"""Chance nodes: which outcome an action tries next, and its Q from the outcomes tried so far."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .seeds import Seed, pick

ROUNDS = 2  # visits that every `Choice` outcome gets first: one for its reward, one to look past it
EVENLY = 0.5  # the share of later visits that ignores the odds, as a rare outcome may matter most


def widening(visits: Any) -> Any:
    """How many sampled outcomes an edge may have: a power of two near twice the root of visits."""
    return 2 << sum(1 * (visits >= 4**k) for k in range(12))


def van_der_corput(shift: Array, index: Array, most: int) -> Array:
    """Well-spread points in [0, 1), for indices up to `most`, turned by a uint32 `shift`."""
    index = index.astype(jnp.uint32)
    turn = shift + sum(((index >> k) & 1) << (31 - k) for k in range(most.bit_length()))
    return (turn >> 8).astype(float) / 2**24


def next_outcome(seed: Seed, probabilities: Array, visits: Array, most: int) -> Array:
    """The outcome [] of a `Choice` [K] for an edge that has had `visits`, of at most `most`.

    The first rounds take every possible outcome, in an order sampled without replacement. Each has
    its own order, or the leaves that earned an action more visits would be the first diluted.
    """
    index, possible = jnp.arange(len(probabilities), dtype=jnp.int32), probabilities > 0
    count = jnp.maximum(possible.sum(dtype=jnp.int32), 1)
    uniform = seed.uniform(1 + index + visits // count * len(index))
    arrival = jnp.where(possible, -jnp.log(uniform) / probabilities, jnp.inf)
    ours, others = arrival[:, None], arrival[None]
    rank = jnp.where(index[None] < index[:, None], others <= ours, others < ours).sum(1)
    shares = jnp.where(possible, (1 - EVENLY) * probabilities + EVENLY / count, 0)
    later = pick(shares, van_der_corput(seed.bits(), visits - ROUNDS * count, most))
    first = (rank == visits % count).argmax().astype(jnp.int32)
    return jnp.where(visits < ROUNDS * count, first, later)


class Sums(NamedTuple):
    """Sums over the outcomes that an edge has tried, each weighted by its chance."""

    chance: Array
    reward: Array
    live: Array  # the chance of those that do not end the game
    value: Array  # of the next states
    expanded: Array  # the chance of those that the search has looked past
    expanded_value: Array

    @staticmethod
    def of(chance: Array, reward: Array, value: Array, ended: Array, expanded: Array) -> "Sums":
        """One outcome's terms."""
        terms = 1, reward, ~ended, value, expanded, expanded * value
        return Sums(*(chance * term for term in terms))

    def q(self, discount: Any, flatness: Array) -> Array:
        """The expected return; 0 with no outcomes.

        A flat leaf says nothing of what follows it, so its expanded siblings speak for it.
        """
        deep = self.expanded > 0
        like_siblings = self.live * self.expanded_value / jnp.where(deep, self.expanded, 1)
        value = self.value + flatness * deep * (like_siblings - self.value)
        return (self.reward + discount * value) / jnp.where(self.chance > 0, self.chance, 1)
