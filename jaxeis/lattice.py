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
        position, last = self.position(side, x), pick_row(self.shape() - 1, side)
        size, *strides = self._strides()
        index, fractions = jnp.where(side, size[0], 0), []
        for axis, stride in enumerate(strides):
            along = jnp.clip(position[axis], -overhang, last[axis] + overhang)
            below = jnp.clip(jnp.floor(along), 0, jnp.maximum(last[axis] - 1, 0))
            index += below.astype(jnp.int32) * pick_row(stride, side)
            fractions.append(along - below)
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
        strides = [jnp.ones(len(self.cells), jnp.int32)]
        for nodes in self.shape().astype(jnp.int32).T[::-1]:
            strides.insert(0, nodes * strides[0])
        return strides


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

            def blend(index: Array, axes: list[Any]) -> Array:
                if not axes:
                    return at(index)
                (step, fraction), *rest = axes
                near, far = blend(index, rest), blend(index + step, rest)
                return near + fraction * (far - near)

            axes = list(zip(self.lattice.steps(side), fractions, strict=True))
            return blend(first, axes if self.interpolate else [])

        values = read(self.values) * factor
        if self.policy is None:
            return values, jnp.zeros(game.num_actions)
        return values, jnp.log(jnp.maximum(read(self.policy), 1e-30))
