"""Where a grid needs more knots, and whether its nodes need more draws."""

from typing import Any, NamedTuple

import numpy as np

from .audit import Findings
from .expect import Expectation
from .region import Axes, tail

RUNAWAY = 1e9  # tolerances: a node with values this large would swamp the rest with its rounding
EXPLAINED = 4  # a residual up to this many times what the grid expects there is no surprise
SLIGHT = 1 / 64  # of the tolerance: no knot is added for less


class Proposals(NamedTuple):
    """N new knots, the most needed first, each with the error that it is meant to mend."""

    errors: np.ndarray
    sides: np.ndarray
    axes: np.ndarray
    knots: np.ndarray

    def added(self, axes: Axes, count: int) -> Axes:
        """The axes with the first `count` of these."""
        sides, along, knots = (x[:count] for x in self[1:])
        return [
            [
                np.union1d(old, knots[(sides == side) & (along == axis)].astype(old.dtype))
                for axis, old in enumerate(own)
            ]
            for side, own in enumerate(axes)
        ]


class Diagnosis(NamedTuple):
    """The error that is owed to the nodes' draws, that owed to the spacing, and knots for it."""

    noise: float
    spacing: float
    proposals: Proposals


def diagnose(
    expected: Expectation, found: Findings, width: int, whole: np.ndarray, tolerance: float
) -> Diagnosis:
    """From a stage with `width` draws at each node, and its audit. `whole` [D] marks integers."""
    # The audit may have met events that are too rare for the nodes' draws.
    scarcity = min(found.width / width, (found.width / width) ** 0.5)
    noise = max(expected.noise, found.verdict.noise * scarcity / 2)
    spacing, error = expected.spacing, max(found.error, tolerance)
    least = max(spacing * min(1 / 3, tolerance / (2 * error)), noise / 8, SLIGHT * tolerance)
    rows = _at_misses(expected, found, scarcity, tolerance)
    for side, needs in enumerate(expected.needs):
        for axis, need in enumerate(needs):
            knots = expected.axes[side][axis].astype(float)
            # Halving a cell leaves a quarter of its error.
            for fraction, share in (1 / 2, 1), (1 / 4, 1 / 4), (3 / 4, 1 / 4):
                cells = np.flatnonzero(share * need > least)
                at = knots[cells] + fraction * np.diff(knots)[cells]
                rows.append((share * need[cells], side, axis, at))
    return Diagnosis(noise, spacing, _sorted(expected.axes, whole, rows))


def _at_misses(
    expected: Expectation, found: Findings, scarcity: float, tolerance: float
) -> list[tuple[Any, ...]]:
    """Knots for the audited states that add most to the error: one state's for each cell."""
    verdict, visited = found.verdict, found.visited
    sizes = abs(verdict.residual) - 3 * verdict.standard_error
    misses = verdict.visits * sizes * (sizes < RUNAWAY * tolerance)
    causes = expected.at(visited)
    causes[:, -1] += verdict.standard_error * scarcity
    rows: dict[Any, tuple[Any, ...]] = {}
    for index in np.argsort(-misses)[: np.sum(misses > SLIGHT * tolerance)]:
        side, x, miss = int(visited.side[index]), visited.features[index], misses[index]
        own = expected.axes[side]
        outside = [axis for axis, knots in enumerate(own) if not knots[0] <= x[axis] <= knots[-1]]
        for axis in outside:
            added = _extension(own[axis], float(x[axis]))
            rows.setdefault(
                (side, axis, x[axis] > own[axis][0], len(added)), (16 * miss, side, axis, added)
            )
        if outside or miss < max(tolerance, found.error) / 8:
            continue
        # What the grid did not expect is narrower than its cells, so a knot goes right on it.
        surprise = sizes[index] > EXPLAINED * causes[index].sum()
        for axis, knots in enumerate(own):
            cell = np.searchsorted(knots, x[axis], "right") - 1
            if surprise or causes[index].argmax() == axis:
                knot = x[axis] if surprise else knots[cell : cell + 2].astype(float).mean()
                rows.setdefault((side, axis, cell), (miss, side, axis, knot))
    return list(rows.values())


def _extension(knots: np.ndarray, x: float) -> np.ndarray:
    """Knots out to x, on it, as it may be all that is there, and as far again beyond."""
    edge, *inner = knots[:2].tolist() if x < knots[0] else knots[::-1][:2].tolist()
    gap = abs(x - edge)
    cell = abs(edge - inner[0]) if inner else gap
    distances = np.append(tail(cell, gap, 4)[1:], max(2 * gap, cell))
    return np.append(edge + np.sign(x - edge) * distances, x)


def _sorted(axes: Axes, whole: np.ndarray, rows: list[tuple[Any, ...]]) -> Proposals:
    """From rows of (errors, side, axis, knots), those that are new."""
    found = [np.zeros((4, 0))]
    for errors, side, axis, knots in rows:
        old = axes[side][axis]
        knots = np.atleast_1d(np.rint(knots) if whole[axis] else knots).astype(old.dtype)
        table = np.stack(np.broadcast_arrays(errors, side, axis, knots))
        found.append(table[:, ~np.isin(knots, old) & np.isfinite(knots)])
    table = np.concatenate(found, 1)
    return Proposals(*table[:, np.argsort(-table[0], kind="stable")])
