"""What a solved grid can tell of its own error, from its curvature and its draws."""

from typing import Any, NamedTuple

import numpy as np

from .discretize import MAX_KNOTS, Discretization
from .iterate import Solved
from .region import Axes, Region, positions
from .walk import Visited

MAX_SWEEPS = 200  # to see where play spends its time; what is left is taken to stay


class Expectation(NamedTuple):
    """For each player, and where a list is nested, for each axis:

    Attributes:
        bends: The error of interpolating along the axis, at its cells and the others' nodes.
        needs: What each of the axis' cells may add to the error at a start.
        blurs: The error that the draws leave at each node.
        blur, noise: The largest of those among the starts, and with what play adds to it.
        size: The largest value among the starts.
    """

    axes: Axes
    bends: list[list[np.ndarray]]
    needs: list[list[np.ndarray]]
    blurs: list[np.ndarray]
    blur: float
    noise: float
    size: float

    @property
    def spacing(self) -> float:
        """The error that is owed to interpolation."""
        return max(need.max(initial=0) for side in self.needs for need in side)

    @property
    def error(self) -> float:
        """The error to expect if every axis, and the draws, are at their worst in one place."""
        return self.noise + max(sum(need.max(initial=0) for need in side) for side in self.needs)

    def at(self, visited: Visited) -> np.ndarray:
        """The residual [N, D + 1] to expect at N states: from each axis, and from the draws."""
        found = np.zeros((len(visited.side), len(self.axes[0]) + 1))
        for side, knots in enumerate(self.axes):
            own = np.flatnonzero(visited.live & (visited.side == side))
            at = positions(knots, visited.features[own]).T
            nodes = np.rint(at).astype(int)
            found[own, -1] = self.blurs[side][tuple(nodes)]
            for axis, bend in enumerate(self.bends[side]):
                if bend.size:
                    cell = at[axis].astype(int).clip(max=bend.shape[axis] - 1)
                    across = at[axis] - cell
                    index = *nodes[:axis], cell, *nodes[axis + 1 :]
                    found[own, axis] = 4 * across * (1 - across) * bend[index]
        return found


def expect(
    region: Region, finite: Discretization, solved: Solved, advantages: np.ndarray | None
) -> Expectation:
    """`advantages` [N, A] are given if the policy interpolates them."""
    placement, alias, whole = finite.placement, finite.placement.alias(), region.whole
    visits, direct = _importance(region, finite, solved)
    blur = np.append(finite.noise[solved.actions[:-1], range(len(finite.noise.T))], 0)[alias]
    most, size = ((abs(x) * direct).max() for x in (blur, solved.values[alias]))
    noise = most + 2 * np.sqrt(((blur * visits) ** 2).sum())
    tables = [placement.by_side(x) for x in (solved.values[alias], blur, visits, direct)]
    bends: list[list[np.ndarray]] = [[] for _ in placement.axes]
    needs: list[list[np.ndarray]] = [[] for _ in placement.axes]
    for side, own in enumerate(placement.axes):
        for axis, knots in enumerate(own):
            values, *weights = (np.moveaxis(table[side], axis, 0) for table in tables)
            bend = _bend(knots, values)
            if advantages is not None:
                gaps = np.moveaxis(placement.by_side(advantages)[side], axis, 0)
                bend = np.maximum(bend, _policy_bend(knots, gaps))
            blurred, visited, started = map(_ends, weights)
            bend = np.maximum(bend - blurred, 0) * _splittable(knots, whole[axis], bend.ndim)
            rest = tuple(range(1, bend.ndim))
            # Play adds up the errors of the cells that it visits, so the worst answers for the sum.
            pooled = (bend * visited).sum(rest) / 2
            pooled *= pooled.sum() / pooled.max(initial=1e-300)
            bends[side].append(np.moveaxis(bend, 0, axis))
            needs[side].append((bend * (started > 0)).max(rest) + pooled)
    return Expectation(placement.axes, bends, needs, tables[1], most, noise, size)


def _importance(region: Region, finite: Discretization, solved: Solved) -> tuple[Any, Any]:
    """For each node [N], the policy's discounted visits, and whether it lies among the starts."""
    placement, size = finite.placement, len(solved.values)
    starts, direct = np.zeros(len(placement.valid)), np.zeros(len(placement.valid))
    views = zip(placement.axes, placement.by_side(starts), placement.by_side(direct), strict=True)
    for side, (knots, counts, inside) in enumerate(views):
        own = region.seen.start & (region.seen.side == side)
        if own.any():
            at = positions(knots, region.seen.features[own])
            np.add.at(counts, tuple(np.rint(at).astype(int).T), 1)
            box = zip(np.floor(at.min(0)), np.ceil(at.max(0)), strict=True)
            inside[tuple(slice(int(low), int(high) + 1) for low, high in box)] = 1
    discount = float(finite.original.discount)
    chain = (discount * finite.table.transitions[solved.actions * size + np.arange(size)]).T
    term = np.bincount(placement.alias(), starts / starts.sum(), size)
    total = term.astype(float)
    for _ in range(MAX_SWEEPS):
        total += (term := chain @ term)
        if term.sum() < 0.01:
            break
    else:
        total += term * min(1 / max(1 - discount, 1e-9), 10 * MAX_SWEEPS)
    visits = np.zeros(len(starts))
    visits[placement.valid] = total[:-1]
    return visits, direct * placement.valid


def _ends(x: np.ndarray) -> np.ndarray:
    """For each cell along the first axis, the sum of its two ends."""
    return x[1:] + x[:-1]


def _splittable(knots: np.ndarray, whole: bool, rank: int) -> np.ndarray:
    finest = (
        1
        if whole
        else 3 * np.spacing(np.maximum(abs(knots[1:]), np.ptp(knots[:2]) + abs(knots[:-1])))
    )
    return ((np.diff(knots) > finest) & (len(knots) < MAX_KNOTS // 4)).reshape(
        -1, *[1] * (rank - 1)
    )


def _bend(knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The error of interpolating in each cell along the first axis, by second differences."""
    widths = np.diff(knots.astype(float)).reshape(-1, *[1] * (values.ndim - 1))
    rises = np.diff(values, axis=0)
    if len(knots) <= 2:
        return abs(rises) / 4
    curvature = 2 * abs(np.diff(rises / widths, axis=0)) / _ends(widths)
    curvature = np.concatenate([curvature[:1], curvature, curvature[-1:]])
    low, high = (f(curvature[1:], curvature[:-1]) * widths**2 / 8 for f in (np.minimum, np.maximum))
    # A jump in a narrow cell says nothing of the flat, wide cell beside it.
    return np.maximum(low, np.minimum(high, abs(rises)))


def _policy_bend(knots: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    """The same for the advantages [n, ..., A] of the best actions, where those change."""
    best = advantages == 0
    changes = ~(best[1:] & best[:-1]).any(-1)
    return changes * np.where(best[1:] | best[:-1], _bend(knots, advantages), 0).max(-1)
