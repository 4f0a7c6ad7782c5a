"""Find where a game's states lie, and lay knots over them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import batch, rules
from .audit import Effort
from .core import Game
from .lattice import Knots
from .regress import MAX_NODES
from .seeds import Seed
from .walk import RECORDS, Place, Visited, walk_on_host, walking_stride

SAMPLED_WALKS = 4  # each gives a block of starts, and their successors
LEAST_REACH = 1e-6  # of a state that the first knots hold; the audit adds others that matter
LONGEST_TAIL = 1e3  # likewise, in lengths of the core
MOST_COUNTED = 2**12  # nodes that integer features may have among them, for a node each

Axes = list[list[np.ndarray]]  # each player's knots along each axis


class Region(NamedTuple):
    """The live states [N] seen in a game, on the host, the simulator calls that found them; and
    whether the walks met a fault."""

    seen: Visited
    sides: int
    transitions: int
    faulty: bool

    @property
    def whole(self) -> np.ndarray:
        """[D], the features that are always integers."""
        return (self.seen.features == np.rint(self.seen.features)).all(0)

    def including(self, more: Visited) -> "Region":
        return self._replace(seen=batch.concatenate([self.seen, batch.take(more, more.live)]))

    def axes(self, cells: int) -> Axes:
        """`cells` even cells over the starts and the bulk of play, and widening ones beyond."""
        whole, found = self.whole, []
        counted = max(4 * cells, MOST_COUNTED ** (1 / max(len(whole), 2)))
        for side in range(self.sides):
            own = batch.take(self.seen[2:], self.seen.side == side)
            features, _, start, reach, _ = own
            if not len(features):
                found.append([np.zeros(1, features.dtype)] * len(whole))
                continue
            likely = features[reach >= min(0.1, reach.max())]
            core = np.concatenate([features[start], np.quantile(likely, [0.1, 0.9], axis=0)])
            every = features[reach >= min(LEAST_REACH, reach.max())]
            ends = zip(every.min(0), core.min(0), core.max(0), every.max(0), whole, strict=True)
            found.append([_knots(*end, cells, counted).astype(features.dtype) for end in ends])
        return [[np.unique(knots) for knots in side] for side in found]


def _knots(
    first: float, low: float, high: float, last: float, whole: bool, cells: int, counted: float
) -> np.ndarray:
    if whole and last - first <= counted:
        return np.arange(first, last + 1)
    near = (high - low) / 4 if high > low else np.inf  # too little to need a tail
    low, high = first if low - first <= near else low, last if last - high <= near else high
    longest, cell = LONGEST_TAIL * (high - low), (high - low) / cells
    below, above = (tail(cell, min(far, longest), cells // 2) for far in (low - first, last - high))
    knots = np.concatenate([low - below, np.linspace(low, high, cells + 1), high + above])
    return np.rint(knots) if whole else knots


def tail(cell: float, length: float, most: int) -> np.ndarray:
    """Up to `most` distances, about doubling from twice `cell`, of which the last is `length`."""
    if length <= 0:
        return np.zeros(0)
    count = int(np.clip(math.log2(max(length / cell, 1)), 1, max(most, 2)))
    return np.geomspace(length, min(2 * cell, length), count)


def count_nodes(axes: Axes) -> int:
    return sum(math.prod(map(len, side)) for side in axes)


def lattice(axes: Axes, capacity: int | None = None) -> Knots:
    """The knots, in arrays with room for `capacity` on each axis."""
    if count_nodes(axes) > MAX_NODES:
        raise ValueError(f"A grid takes up to {MAX_NODES:,} nodes, not {count_nodes(axes):,}.")
    counts = np.array([[len(knots) for knots in side] for side in axes], np.int32)
    knots = np.zeros((*counts.shape, capacity or counts.max() + 1), jnp.result_type(float))
    for (side, axis), count in np.ndenumerate(counts):
        knots[side, axis, :count] = axes[side][axis]
    return Knots(jax.device_put(knots), jax.device_put(counts))


def positions(knots: list[np.ndarray], features: np.ndarray) -> np.ndarray:
    """Features [N, D] in units of one player's nodes, clipped to them."""
    pairs = zip(features.T, knots, strict=True)
    return np.stack([np.interp(x, axis, np.arange(len(axis))) for x, axis in pairs], 1)


def survey(seed: Seed, game: Game, effort: Effort, policy: Any = None) -> Region:
    """The starts, and wherever random play and climbing take them.

    The policy is not followed. It only lets this share the audit's compiled walk.
    """
    records = effort.walkers * RECORDS
    strides = [0] * SAMPLED_WALKS + [walking_stride(np, game, effort.draws / records)]
    bound, found = jax.device_put((game, policy)), []
    nowhere = Place.nowhere(np, game, effort.walkers)
    for index, stride in enumerate(strides):
        seeds = seed.child(index).child(np.arange(effort.walkers))
        walked = walk_on_host(*bound, seeds, nowhere, np.int32(stride), np.False_)
        found.append(jax.device_get(walked))
    seen = batch.concatenate([walk.visited for walk in found])
    faulty = any(walk.faulty for walk in found)
    if not (seen.live & seen.start).any() and not faulty:
        raise ValueError(f"{type(game).__name__}.sample_state gives no live, finite state.")
    calls = records * int(np.maximum(strides, 1).sum())
    return Region(batch.take(seen, seen.live), rules.sides(game), calls, faulty)
