"""Look at many states with a few draws each, and keep those that deserve a close look."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import batch
from .backup import preference
from .core import State
from .measure import Frame, Measured, Probes, Setting
from .probe import Prober
from .seeds import Seed
from .walk import RECORDS, Place, Visited

GROUP = 16  # states of which only the highest scorer can become a suspect, to save sorting
ONWARD = 4  # one round in this many goes on with the walk, and screens its every move


class _Suspects(NamedTuple):
    """The states with the highest scores; -1 marks a state that only fills its row."""

    visited: Visited
    scores: Any

    def join(self, xp: Any, visited: Visited, scores: Any, frame: Frame | None) -> "_Suspects":
        """With a frame, each patch of the features gets a suspect before any gets two. A small
        residual can matter more than a large one, if play stays in it."""
        count = len(self.scores)
        scores = xp.where(visited.live, xp.where(xp.isnan(scores), np.inf, scores), -1)
        tops = scores.reshape(-1, GROUP).argmax(1) + xp.arange(0, len(scores), GROUP)
        visited, scores = batch.concatenate([tuple(self), batch.take((visited, scores), tops)], xp)
        order = xp.argsort(-scores)
        if frame is not None:
            places = xp.arcsinh(xp.nan_to_num(frame.place(visited.features[order])))
            cells = xp.floor(places * (count ** (1 / places.shape[1]) / 3)).astype(np.int32)
            salts = np.arange(places.shape[1], dtype=np.int32) * 2654 + 1
            patches = ((cells * salts[None]).sum(1) + visited.side[order] * (count // 2)) % count
            by_patch = xp.argsort(patches, stable=True)
            leads = (xp.diff(patches[by_patch], prepend=-1) != 0)[xp.argsort(by_patch)]
            order = order[xp.argsort(~leads | (scores[order] < 0), stable=True)]
        return _Suspects(*batch.take((visited, scores), order[:count]))


class _Screened(NamedTuple):
    pools: list[_Suspects]
    box: Any
    origins: Place  # of the next round that goes on with the walk


def screen(
    prober: Prober,
    setting: Setting,
    walked: Visited,
    rounds: Any,
    count: int,
    suspicion: Callable[[Visited], Any] | None,
) -> tuple[Visited, Any]:
    """`count` suspects, and the box [2, D] of the likely states.

    It screens the `walked` states, and then as many fresh ones in each of `rounds` rounds. The
    first half are starts with large residuals, and the rest are other states with them, and
    successors that stray far.
    Where a few draws are too noisy to show a residual, `suspicion` can say where to expect one.
    """
    xp, frame, total = prober.xp, setting.frame, len(walked.live)
    walkers = np.arange(total // RECORDS)

    def one_round(index: Any, carry: _Screened) -> _Screened:
        onward = index % ONWARD == ONWARD - 1
        fresh = prober.walk(index + 2, carry.origins, onward.astype(np.int32), onward).visited
        last = Place.of(batch.take(fresh, slice(-len(walkers), None)))
        visited = batch.choose(xp, index == 0, walked, fresh)
        # Starts that share their draws are ranked by their residuals, and not by their luck.
        shared = visited.start & ((index + 1) % ONWARD >= 2) & (suspicion is None)
        seeds = prober.seeds(1, index, total)
        seeds = batch.take(seeds, xp.where(shared, 0, xp.arange(total)))
        sizes, seen = glance(prober, setting, visited.states, seeds)
        scores = sizes * visited.reach

        live, features, side = prober.look(seen.farthest)
        never = xp.zeros_like(live)
        strays = Visited(
            seen.farthest, live & visited.live, features, side, never, 0 * visited.reach, never
        )
        beyond = seen.distance - batch.fold(xp.maximum, abs(frame.place(visited.features)).T)
        begun, others = (
            visited._replace(live=visited.live & x) for x in (visited.start, ~visited.start)
        )
        if suspicion:
            expected = begun, suspicion(visited)
        else:
            luck = xp.median(xp.nan_to_num(scores[: len(walkers)]))  # the first records are starts
            expected = begun._replace(live=begun.live & shared), abs(scores - luck)
        entries = [
            (*expected, None),
            (begun, scores, frame),
            (others, scores, frame),
            (strays, xp.maximum(beyond, 0) * visited.reach, frame),
        ]
        low, high = likely_box(xp, visited)
        return _Screened(
            [pool.join(xp, *x) for pool, x in zip(carry.pools, entries, strict=True)],
            xp.stack([xp.minimum(carry.box[0], low), xp.maximum(carry.box[1], high)]),
            batch.choose(xp, onward, last, carry.origins),
        )

    sizes = [eighths * count // 8 for eighths in (1, 3, 2, 2)]
    pools = [_Suspects(batch.take(walked, slice(n)), 0 * walked.reach[:n] - 1) for n in sizes]
    # Each walker goes on from another stage of its walk, so that together they cover it.
    records = walkers // 4 * 7 % RECORDS
    origins = Place.of(batch.take(walked, records * len(walkers) + walkers))
    start = _Screened(pools, likely_box(xp, walked), origins)
    pools, box, _ = prober.repeat(0, rounds + 1, one_round, start)
    return batch.concatenate([pool.visited for pool in pools], xp), box


def glance(prober: Prober, setting: Setting, states: State, seeds: Seed) -> tuple[Any, Measured]:
    """One run at two blocks of states [N]: the larger of the best action's residual and the
    policy's [N], and the rest that was measured."""
    xp, total = prober.xp, batch.size(states)
    probes = Probes(states, seeds, xp.zeros(total, np.int32), xp.zeros(total, setting.decay.dtype))
    halves = (batch.take(probes, part) for part in (slice(total // 2), slice(total // 2, None)))
    seen = batch.concatenate([prober.measure(setting, x)._replace(edges=None) for x in halves], xp)
    residuals = xp.where(seen.legal, seen.residuals, 0).T
    best = batch.fold(xp.maximum, preference(residuals, seen.legal.T, seen.maximizer))
    played = batch.fold(xp.add, xp.where(seen.chances.T > 0, seen.chances.T * residuals, 0))
    return xp.maximum(abs(best), abs(played)), seen


def likely_box(xp: Any, visited: Visited) -> Any:
    """The box [2, D] around the states that play is at all likely to come to."""
    likely = visited.live & (visited.reach > xp.where(visited.usual, 1e-3, 0.05))
    low, high = (xp.where(likely, visited.features.T, end) for end in (np.inf, -np.inf))
    return xp.stack([low.min(1), high.max(1)])


def with_margin(xp: Any, box: Any) -> Any:
    """A sample's extremes fall short of the true ones. Among many features, as on a board, some
    value is always too rare to have been seen."""
    low, high = box
    margin = (high - low) / 16 + 1e-5 * abs(high)
    if len(low) > 6:
        margin = xp.where((low % 1 == 0) & (high % 1 == 0), high - low + 1, margin)
    return xp.stack([low - margin, high + margin])
