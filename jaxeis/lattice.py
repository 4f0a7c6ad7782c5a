"""A grid of nodes for each player, and multilinear interpolation on it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import rules
from .backup import sign
from .batch import pick_row
from .core import Game, State
from .struct import Struct


class Nodes(Struct):
    """Nodes on P players' boxes in D dimensions, numbered in C order, one player after another."""

    def shape(self) -> Array:
        """Nodes along each axis, [P, D]."""
        raise NotImplementedError

    def locate(self, side: Array, x: Array) -> list[tuple[Array, Array]]:
        """Along each of the D axes, the cell that is nearest to x [D], and how far across it."""
        raise NotImplementedError

    def cell(self, side: Array, x: Array, overhang: Any = 0.0) -> tuple[Array, list[Array]]:
        """The first node of the cell that holds x [D], and the D fractions across that cell.

        Fractions extrapolate by up to `overhang` cells past the nodes, and then stay constant.
        """
        size, *strides = self._strides()
        index, fractions = pick_row(jnp.cumsum(size) - size, side), []
        for (below, fraction), stride in zip(self.locate(side, x), strides, strict=True):
            index += below.astype(jnp.int32) * pick_row(stride, side)
            fractions.append(jnp.clip(fraction, -overhang, 1 + overhang))
        return index, fractions

    def steps(self, side: Array) -> list[Array]:
        """From a cell's first node to its far side, along each of the D axes."""
        pairs = zip(self.shape().T, self._strides()[1:], strict=True)
        return [pick_row(jnp.where(nodes > 1, stride, 0), side) for nodes, stride in pairs]

    def stencil(self, side: Array, x: Array, overhang: Any = 0.0) -> tuple[Array, Array]:
        """The nodes [2**D] that interpolate at x [D], and their weights."""
        (nodes, fractions), weights = self.cell(side, x, overhang), jnp.ones(())
        corners = np.indices((2,) * len(x)).reshape(len(x), -1) == 1
        for far, step, fraction in zip(corners, self.steps(side), fractions, strict=True):
            nodes += jnp.where(far, step, 0)
            weights *= jnp.where(far, fraction, 1 - fraction)
        return nodes, weights

    def _strides(self) -> list[Array]:
        """Each player's number of nodes [P], and then the D axes' strides."""
        strides = [jnp.ones(len(self.shape()), jnp.int32)]
        for nodes in self.shape().astype(jnp.int32).T[::-1]:
            strides.insert(0, nodes * strides[0])
        return strides


class Lattice(Nodes):
    """Evenly spaced nodes.

    Attributes:
        low, high: [P, D], the ends.
        cells: [P, D]; 0 gives a single node.
        tails, reach: Only in solutions saved in format 1: the cells [2, P, D] that widen
            geometrically below and above the ends, and the lengths of the box that they cover.
    """

    low: Array
    high: Array
    cells: Array
    tails: Array | None = None
    reach: Array | None = None

    def shape(self) -> Array:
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

    def locate(self, side: Array, x: Array) -> list[tuple[Array, Array]]:
        pairs = zip(self.position(side, x), pick_row(self.shape(), side), strict=True)
        below = [(jnp.clip(jnp.floor(at), 0, jnp.maximum(nodes - 2, 0)), at) for at, nodes in pairs]
        return [(cell, at - cell) for cell, at in below]


class Knots(Nodes):
    """Nodes at any rising coordinates: the first `counts` [P, D] of `knots` [P, D, K]."""

    knots: Array
    counts: Array

    def shape(self) -> Array:
        return self.counts

    def locate(self, side: Array, x: Array) -> list[tuple[Array, Array]]:
        _, dimensions, capacity = self.knots.shape
        knots, counts = self.knots.reshape(-1, 1), pick_row(self.counts, side)

        def along(axis: int) -> tuple[Array, Array]:
            first = (jnp.where(side, dimensions, 0) + axis).astype(jnp.int32) * capacity
            last, at = first + jnp.maximum(counts[axis] - 2, 0), jax.lax.stop_gradient(x[axis])

            def halve(bit: Array, below: Array) -> Array:
                ahead = jnp.minimum(below + (1 << (bits - 1 - bit)), last)
                return jnp.where(_entry(knots, ahead)[0] <= at, ahead, below)

            # The loop's length is traced, so that a finer grid does not compile again.
            bits = 32 - jax.lax.clz(jnp.maximum(self.counts[:, axis].max() - 2, 0))
            below = jax.lax.fori_loop(
                jnp.int32(0), bits, halve, first + jnp.zeros_like(at, jnp.int32)
            )
            low, high = _entry(knots, below)[0], _entry(knots, below + 1)[0]
            return below - first, (x[axis] - low) / jnp.where(counts[axis] > 1, high - low, 1)

        return [along(axis) for axis in range(dimensions)]


def _entry(table: Array, index: Array) -> Array:
    # A vector of indices makes a gather with one index for each lane, not two.
    return table.at[index[None]].get(mode="clip", wrap_negative_indices=False)[0]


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

    lattice: Any
    values: Array
    policy: Array | None = None
    interpolate: bool = True
    overhang: float = 0.0

    def __call__(self, game: Game, state: State) -> tuple[Array, Array]:
        side, x, factor = view(game, state)
        first, fractions = self.lattice.cell(side, x, self.overhang)

        def read(table: Array) -> Array:
            def blend(index: Array, axes: list[Any]) -> Array:
                if not axes:
                    return _entry(table, index)
                (step, fraction), *rest = axes
                near, far = blend(index, rest), blend(index + step, rest)
                return near + fraction * (far - near)

            axes = list(zip(self.lattice.steps(side), fractions, strict=True))
            return blend(first, axes if self.interpolate else [])

        values = read(self.values) * factor
        if self.policy is None:
            return values, jnp.zeros(game.num_actions)
        return values, jnp.log(jnp.maximum(read(self.policy), 1e-30))
