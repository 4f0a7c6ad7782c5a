"""Where a grid needs more knots, and whether its nodes need more draws."""

from typing import Any, NamedTuple

import numpy as np

from .audit import Findings
from .discretize import MAX_KNOTS, Discretization
from .iterate import Solved
from .region import Axes, Region, positions, tail

MAX_SWEEPS = 200  # to see where play spends its time; what is left is taken to stay
RUNAWAY = 1e9  # tolerances: a node with values this large would swamp the rest with its rounding
EXPLAINED = 4  # a residual up to this many times what the grid expects there is no surprise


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
    region: Region,
    finite: Discretization,
    solved: Solved,
    advantages: np.ndarray | None,
    findings: Findings,
    width: int,
    tolerance: float,
) -> Diagnosis:
    """From a solved stage with `width` draws and its audit. `advantages` [N, A] is the policy."""
    placement, alias, whole = finite.placement, finite.placement.alias(), region.whole
    visits, direct = _importance(region, finite, solved)
    noise = np.append(finite.noise[solved.actions[:-1], range(len(finite.noise.T))], 0)[alias]
    # The audit may have met events that are too rare for the nodes' draws.
    ratio = findings.width / width
    scarcity = min(ratio, ratio**0.5)
    noisy = max(
        (noise * direct).max() + 2 * np.sqrt(((noise * visits) ** 2).sum()),
        findings.verdict.noise * scarcity / 2,
    )
    tables = (
        solved.values[alias],
        noise,
        visits,
        direct,
        *([] if advantages is None else [advantages]),
    )
    parts = list(zip(*map(placement.by_side, tables), strict=True))
    bends, needs = {}, {}
    for side, knots in enumerate(placement.axes):
        values, *weights = parts[side][:4]
        for axis in np.flatnonzero([len(x) > 1 for x in knots]):
            bend = _bend(knots[axis], np.moveaxis(values, axis, 0))
            if advantages is not None:
                bend = np.maximum(
                    bend, _policy_bend(knots[axis], np.moveaxis(parts[side][4], axis, 0))
                )
            blur, visited, started = (_ends(np.moveaxis(x, axis, 0)) for x in weights)
            bend = np.maximum(bend - blur, 0) * _splittable(knots[axis], whole[axis], bend.ndim)
            rest = tuple(range(1, bend.ndim))
            pooled = (bend * visited).sum(rest) / 2
            pooled *= pooled.sum() / max(pooled.max(), 1e-300)
            bends[side, axis] = np.moveaxis(bend, 0, axis)
            needs[side, axis] = (bend * (started > 0)).max(rest) + pooled
    spacing = max((need.max() for need in needs.values()), default=0.0)
    least = max(spacing * min(1 / 3, tolerance / (2 * findings.error)), noisy / 8, tolerance / 64)

    rows: list[tuple[Any, ...]] = []
    for (side, axis), need in needs.items():
        knots = placement.axes[side][axis].astype(float)
        for fraction, share in (1 / 2, 1), (1 / 4, 1 / 4), (3 / 4, 1 / 4):
            cells = np.flatnonzero(share * need > least)
            at = knots[cells] + fraction * np.diff(knots)[cells]
            rows.append((share * need[cells], side, axis, at))
    blur = np.sqrt((noise**2 * visits).sum() / visits.sum())
    rows += _at_misses(placement.axes, bends, findings, blur, scarcity, tolerance)
    return Diagnosis(noisy, spacing, _sorted(placement.axes, whole, rows))


def _importance(region: Region, finite: Discretization, solved: Solved) -> tuple[Any, Any]:
    """At the nodes [N]: the policy's discounted visits from a start, and whether it is among them."""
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
    total = term.copy()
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
    """The error of linear interpolation in each cell along the first axis, by second differences."""
    widths = np.diff(knots.astype(float)).reshape(-1, *[1] * (values.ndim - 1))
    rises = np.diff(values, axis=0)
    if len(knots) == 2:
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


def _at_misses(
    axes: Axes,
    bends: dict[Any, Any],
    findings: Findings,
    blur: float,
    scarcity: float,
    tolerance: float,
) -> list[tuple[Any, ...]]:
    """Knots for the audited states that add most to the error: around them, or on them."""
    verdict, visited, rows, done = findings.verdict, findings.visited, [], set()
    sizes = abs(verdict.residual) - 3 * verdict.standard_error
    misses = verdict.visits * sizes * (sizes < RUNAWAY * tolerance)
    for index in np.argsort(-misses)[: np.sum(misses > tolerance / 64)]:
        side, x, miss = int(visited.side[index]), visited.features[index], misses[index]
        knots = axes[side]
        cells = tuple(
            np.searchsorted(axis, at, "right") - 1 for axis, at in zip(knots, x, strict=True)
        )
        outside = [k for k, axis in enumerate(knots) if not axis[0] <= x[k] <= axis[-1]]
        for k in outside:
            # Far enough for what lies a little beyond; the state itself may be all that is there.
            edge, inner = knots[k][:: 1 if x[k] < knots[k][0] else -1][
                [0, min(1, len(knots[k]) - 1)]
            ]
            gap, cell = float(x[k] - edge), float(abs(edge - inner))
            if (
                mark := (side, k, gap > 0, int(np.log2(1 + abs(gap) / (cell or abs(gap)))))
            ) not in done:
                reach = np.append(tail(cell or abs(gap), abs(gap), 4), max(2 * abs(gap), cell))
                rows.append((16 * miss, side, k, np.append(edge + np.sign(gap) * reach[1:], x[k])))
                done.add(mark)
        if outside or miss < max(tolerance, findings.error) / 8:
            continue
        expected = {
            k: bend[
                tuple(
                    slice(max(min(c, n - 1), 0), c + 2 - (a == k))
                    for a, (c, n) in enumerate(zip(cells, bend.shape, strict=True))
                )
            ].max()
            for (own, k), bend in bends.items()
            if own == side
        }
        drawn = blur + verdict.standard_error[index] * scarcity
        surprise = sizes[index] > EXPLAINED * (sum(expected.values()) + drawn)
        for k, bend in expected.items():
            cell = knots[k][cells[k] : cells[k] + 2].astype(float)
            largest = bend == max(expected.values()) > drawn
            if (side, k, cells[k]) not in done and (surprise or largest):
                rows.append((miss, side, k, x[k] if surprise else cell.mean()))
                done.add((side, k, cells[k]))
    return rows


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
