"""Climb from sampled starts to the peaks of the residual, which in many dimensions no sample hits.

The states on the way are made up: they lie among the starts, but `sample_state` may never give
them. So they count in the error only up to a limit, and a failure there is passed over.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from . import batch, rules
from .core import Game, State
from .probe import Prober
from .seeds import Seed
from .walk import Visited

MAX_STEPS = 10
DIMENSIONS = range(3, 65)  # in fewer, samples are dense; in more, so few steps go nowhere
STRIDES = 0.5, 0.03  # the longest and the shortest, as shares of the gap between two starts


def has_peaks(game: Game) -> bool:
    specs = jax.tree.leaves(rules.state_spec(game))
    return sum(spec.size for spec in specs if _is_float(spec)) in DIMENSIONS


def find_peaks(
    prober: Prober,
    score: Callable[[State, Seed], Any],
    origins: Visited,
    starts: State,
    steps: Any,
) -> Visited:
    """The peaks [K] above `origins` [K], by differential evolution among N sampled `starts`.

    `score` gives the size of the residual at N states. The rivals for one peak share their draws,
    so that noise does not choose among them.
    """
    xp, count, total = prober.xp, len(origins.live), batch.size(starts)
    lanes, cloud = np.arange(total), _coordinates(xp, starts)
    family, rivals = lanes % count, batch.take(origins.states, lanes % count)
    seeds = batch.take(prober.seeds(3, 0, count), family)
    strides = np.append(0, np.geomspace(*STRIDES, total // count - 1)).repeat(count)[:, None]
    # A coordinate whose values repeat is a count or a label, and is left alone.
    strides = strides * ((xp.diff(xp.sort(cloud, axis=0), axis=0) > 0).mean(0) > 0.25)[None]
    is_among = _outline(xp, cloud)

    def step(index: Any, best: Any) -> Any:
        gaps = cloud - cloud[(lanes + (index + 1) * (total // (2 * MAX_STEPS + 1))) % total]
        gaps, here = xp.roll(gaps, index * (count + 1), 0), best[family]
        tried = (here + strides * gaps).clip(cloud.min(0)[None], cloud.max(0)[None])
        tried = xp.where(is_among(tried)[:, None] & (strides > 0), tried, here).astype(best.dtype)
        states = _with_coordinates(rivals, tried)
        scores = score(states, seeds)
        scores = xp.where(prober.look(states)[0] & xp.isfinite(scores), scores, -1)
        return tried[scores.reshape(-1, count).argmax(0) * count + np.arange(count)]

    best = prober.repeat(0, steps, step, _coordinates(xp, origins.states))
    states = _with_coordinates(rivals, best[family])
    states, (live, features, side) = batch.take((states, prober.look(states)), slice(count))
    live = live & origins.live & origins.start
    return Visited(states, live, features, side, live, 0 * origins.reach, xp.zeros_like(live))


def _outline(xp: Any, cloud: Any) -> Callable[[Any], Any]:
    """Whether points [N, C] lie in the ellipsoid that holds the cloud [N, C], with a margin."""
    centre, spread = cloud.mean(0)[None], xp.maximum(cloud.std(0), 1e-30)[None]
    scaled = (cloud - centre) / spread
    precision = xp.linalg.inv(scaled.T @ scaled / len(cloud) + 1e-3 * xp.eye(cloud.shape[1]))

    def radius(points: Any) -> Any:
        x = (points - centre) / spread
        return (x @ precision * x).sum(1)

    farthest = 1.25 * radius(cloud).max()
    return lambda points: radius(points) <= farthest


def _is_float(leaf: Any) -> bool:
    return jax.numpy.issubdtype(leaf.dtype, np.floating)


def _coordinates(xp: Any, states: State) -> Any:
    """The floats [N, C] of states [N]."""
    leaves = filter(_is_float, jax.tree.leaves(states))
    return xp.concatenate([x.reshape(len(x), -1) for x in leaves], 1)


def _with_coordinates(states: State, coordinates: Any) -> State:
    leaves, structure = jax.tree.flatten(states)
    for index, leaf in enumerate(leaves):
        if _is_float(leaf):
            own, coordinates = coordinates[:, : leaf[0].size], coordinates[:, leaf[0].size :]
            leaves[index] = own.reshape(leaf.shape).astype(leaf.dtype)
    return jax.tree.unflatten(structure, leaves)
