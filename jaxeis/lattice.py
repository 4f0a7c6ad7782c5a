"""A regular grid of nodes for each player, and multilinear interpolation on it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from . import rules
from .backup import sign
from .batch import pick_row
from .core import Game, State
from .struct import Struct


class Lattice(Struct):
    """Nodes on P players' boxes in D dimensions, numbered in C order, one player after another.

    Attributes:
        low, high: [P, D], the ends of the evenly spaced core.
        cells: [P, D], the core's cells; 0 gives a single node.
        tails: None, or the cells [2, P, D] added below and above the core. They widen
            geometrically, so that a few of them cover states that are far away and rarely seen.
        reach: With tails, the distance [2, P, D] that they cover, in lengths of the core.
    """

    low: Array
    high: Array
    cells: Array
    tails: Array | None = None
    reach: Array | None = None

    def shape(self) -> Array:
        """Nodes along each axis, [P, D]."""
        return self.cells + 1 if self.tails is None else self.cells + 1 + self.tails.sum(0)

    def position(self, side: Array, x: Array) -> Array:
        """Features [D] in units of nodes, not yet clipped to the lattice."""
        length = jnp.where(self.high > self.low, self.high - self.low, 1)
        offset = x - pick_row(self.low, side)
        if self.tails is None or self.reach is None:
            return offset * pick_row(self.cells / length, side)
        t, cells = offset / pick_row(length, side), pick_row(self.cells, side)
        ends = []
        for tail, reach, past in zip(self.tails, self.reach, (-t, t - 1), strict=True):
            tail, reach, past = pick_row(tail, side), pick_row(reach, side), jnp.maximum(past, 0)
            warped = tail * jnp.log1p(4 * past) / jnp.log1p(4 * jnp.where(tail > 0, reach, 1))
            ends.append(jnp.where(tail > 0, warped, past * cells))
        return pick_row(self.tails[0], side) + jnp.clip(t, 0, 1) * cells - ends[0] + ends[1]

    def axis(self, side: int, axis: int) -> np.ndarray:
        """The nodes' coordinates along one axis: the inverse of `position`."""
        low, high, cells = (np.asarray(x)[side, axis] for x in (self.low, self.high, self.cells))
        t = np.linspace(0, 1, cells + 1)
        if self.tails is not None:
            tails, reach = (np.asarray(x)[:, side, axis] for x in (self.tails, self.reach))
            below, above = (
                np.expm1(np.linspace(0, np.log1p(4 * far), n + 1)[1:]) / 4
                for n, far in zip(tails, reach, strict=True)
            )
            t = np.concatenate([-below[::-1], t, 1 + above])
        return low * (1 - t) + high * t

    def cell(self, side: Array, x: Array, overhang: Any = 0.0) -> tuple[Array, list[Array]]:
        """The first node of the cell that holds x [D], and the D fractions across that cell.

        Fractions extrapolate by up to `overhang` cells past the lattice, and then stay constant.
        """
        shape = self.shape().astype(jnp.int32)
        position, last = self.position(side, x), pick_row(shape - 1, side)
        index = pick_row(jnp.cumsum(shape.prod(1)) - shape.prod(1), side).astype(jnp.int32)
        fractions = []
        for axis, stride in enumerate(self._strides(side)):
            along = jnp.clip(position[axis], -overhang, last[axis] + overhang)
            below = jnp.clip(jnp.floor(along), 0, jnp.maximum(last[axis] - 1, 0))
            index += below.astype(jnp.int32) * stride
            fractions.append(along - below)
        return index, fractions

    def corners(self, side: Array, first: Array) -> list[Array]:
        """The 2**D nodes of a cell, in C order."""
        single, nodes = pick_row(self.shape() == 1, side), [first]
        for axis, stride in enumerate(self._strides(side)):
            step = jnp.where(single[axis], 0, stride)
            nodes = [index for node in nodes for index in (node, node + step)]
        return nodes

    def stencil(self, side: Array, x: Array, overhang: Any = 0.0) -> tuple[Array, Array]:
        """The nodes [2**D] that interpolate at x [D], and their weights."""
        first, fractions = self.cell(side, x, overhang)
        weights = [jnp.ones(())]
        for fraction in fractions:
            weights = [w * part for w in weights for part in (1 - fraction, fraction)]
        return jnp.stack(self.corners(side, first)), jnp.stack(weights)

    def _strides(self, side: Array) -> list[Any]:
        shape = self.shape().astype(jnp.int32)
        inner = [shape[:, k:].prod(1, dtype=jnp.int32) for k in range(1, shape.shape[1])]
        return [*(pick_row(stride, side) for stride in inner), jnp.int32(1)]


def view(game: Game, state: State) -> tuple[Array, Array, Any]:
    """What a regressor sees: the side (True for a minimizer who is kept apart), the features
    [D], and the factor from the maximizer's value to the stored one."""
    maximizer = rules.maximizer(game, state)
    side = ~maximizer & (rules.sides(game) == 2)
    return side, rules.features(game, state), sign(maximizer) if game.mover_view else 1


class Surface(Struct):
    """Values [nodes, K] and probabilities [nodes, A] on a lattice: a fitted `Grid`.

    Without `interpolate`, a cell's entry stands at its first node.
    """

    lattice: Lattice
    values: Array
    policy: Array | None = None
    interpolate: bool = True
    overhang: float = 0.0

    def __call__(self, game: Game, state: State) -> tuple[Array, Array]:
        side, x, factor = view(game, state)
        first, fractions = self.lattice.cell(side, x, self.overhang)

        def read(table: Array) -> Array:
            def at(index: Array) -> Array:
                # A vector of indices makes a gather with one index for each lane, not two.
                return table.at[index[None]].get(mode="clip", wrap_negative_indices=False)[0]

            if not self.interpolate:
                return at(first)
            entries = [at(index) for index in self.lattice.corners(side, first)]
            for fraction in reversed(fractions):
                pairs = zip(entries[::2], entries[1::2], strict=True)
                entries = [lower + fraction * (upper - lower) for lower, upper in pairs]
            return entries[0]

        values = read(self.values) * factor
        if self.policy is None:
            return values, jnp.zeros(game.num_actions)
        return values, jnp.log(jnp.maximum(read(self.policy), 1e-30))
