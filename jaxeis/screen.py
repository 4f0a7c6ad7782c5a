"""Look at many states with a few draws each, and keep those that deserve a close look."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import batch
from .backup import preference
from .measure import Frame, Probes, Setting
from .probe import Prober
from .walk import Visited

GROUP = 16  # states of which only the highest scorer can become a suspect, to save sorting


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


def screen(
    prober: Prober,
    setting: Setting,
    walked: Visited,
    starts: Callable[[Any], Visited],
    rounds: Any,
    count: int,
    suspicion: Callable[[Visited], Any] | None,
) -> tuple[Visited, Any]:
    """`count` suspects, and the box [2, D] of the likely states.

    It screens the `walked` states, and then `starts(index)` for each of `rounds` indices. The
    suspects are starts and other states with large residuals, and successors that stray far.
    Where a few draws are too noisy to show a residual, `suspicion` can say where to expect one.
    """
    xp, frame, lanes = prober.xp, setting.frame, len(walked.live) // 2

    def one_round(index: Any, carry: tuple[list[_Suspects], Any]) -> tuple[list[_Suspects], Any]:
        visited = batch.choose(xp, index == 0, walked, starts(index))
        zeros = xp.zeros(2 * lanes, np.int32)
        probes = Probes(visited.states, prober.seeds(1, index, 2 * lanes), zeros, 0 * visited.reach)
        halves = (batch.take(probes, part) for part in (slice(lanes), slice(lanes, None)))
        seen = batch.concatenate(
            [prober.measure(setting, x)._replace(edges=None) for x in halves], xp
        )
        residuals = xp.where(seen.legal, seen.residuals, 0).T
        best = batch.fold(xp.maximum, preference(residuals, seen.legal.T, seen.maximizer))
        played = batch.fold(xp.add, xp.where(seen.chances.T > 0, seen.chances.T * residuals, 0))
        scores = xp.maximum(abs(best), abs(played)) * visited.reach

        live, features, side = prober.look(seen.farthest)
        never = xp.zeros_like(live)
        strays = Visited(
            seen.farthest, live & visited.live, features, side, never, probes.radius, never
        )
        beyond = seen.distance - batch.fold(xp.maximum, abs(frame.place(visited.features)).T)
        begun, others = (
            visited._replace(live=visited.live & x) for x in (visited.start, ~visited.start)
        )
        entries = [
            (begun, scores, frame),
            (begun, suspicion(visited), None) if suspicion else (begun, scores, None),
            (others, scores, frame),
            (strays, xp.maximum(beyond, 0) * visited.reach, frame),
        ]
        (pools, box), (low, high) = carry, likely_box(xp, visited)
        box = xp.stack([xp.minimum(box[0], low), xp.maximum(box[1], high)])
        return [pool.join(xp, *x) for pool, x in zip(pools, entries, strict=True)], box

    sizes = [eighths * count // 8 for eighths in (3, 1, 2, 2)]
    pools = [_Suspects(batch.take(walked, slice(n)), 0 * walked.reach[:n] - 1) for n in sizes]
    pools, box = prober.repeat(0, rounds + 1, one_round, (pools, likely_box(xp, walked)))
    return batch.concatenate([pool.visited for pool in pools], xp), box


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
