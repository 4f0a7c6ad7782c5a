"""Exact k-nearest-neighbour regression."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .core import Game, State
from .lattice import view
from .regress import Examples, standardiser, viewed
from .struct import Struct, check_count

_APART = 1e9  # separates the players, and unlabelled states, along an extra axis


class NearestNeighbors(Struct):
    """The mean over the `k` nearest examples of the same player, in standardised features."""

    k: int = 5

    def _validate(self) -> None:
        check_count(self, "k")

    def init(self, key: Array, game: Game, pilot: State, like: Examples) -> "Neighborhood":
        if len(like.values) < self.k:
            raise ValueError(f"k is {self.k}, but there are only {len(like.values)} examples.")
        shift, factor = standardiser(jax.vmap(lambda state: view(game, state)[1])(pilot))
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
        return self._store(game, shift, factor, blank)

    def fit(
        self, key: Array, game: Game, model: "Neighborhood", examples: Examples
    ) -> "Neighborhood":
        return self._store(game, model.shift, model.factor, examples)

    def _store(self, game: Game, shift: Array, factor: Array, examples: Examples) -> "Neighborhood":
        side, x, values = viewed(game, examples)
        group = jnp.where(examples.weights.max(1) > 0, side, 3)
        index = Index.of(_place(group, x, shift, factor))
        return Neighborhood(index, shift, factor, values, examples.weights, examples.policy, self.k)


def _place(group: Array, x: Array, shift: Array, factor: Array) -> Array:
    x = jax.vmap(lambda row: (row - shift) * factor)(x)
    return jnp.concatenate([x, _APART * group[:, None].astype(x.dtype)], 1)


class Index(Struct):
    """The leaves of a k-d tree: points [L, D, B], their ids [L, B], and boxes [D, L]."""

    points: Array
    ids: Array
    low: Array
    high: Array

    @staticmethod
    def of(points: Array) -> "Index":
        """Halve points [N, D] along the widest axis until there are about 3√N leaves."""
        count, dimensions = points.shape
        # Boxes prune next to nothing in many dimensions, so there one leaf holds everything.
        depth = min(math.log2(count) / 2 + 2, math.log2(count / 8)) if dimensions <= 7 else 0
        depth = max(0, math.floor(depth))
        ids = jnp.arange(-(-count // 2**depth) * 2**depth, dtype=jnp.int32)[None]
        for _ in range(depth):
            cloud = jax.lax.stop_gradient(points)[ids % count]
            widest = jnp.ptp(cloud, axis=1).argmax(1)
            order = jnp.take_along_axis(cloud, widest[:, None, None], 2)[..., 0].argsort(1)
            ids = jnp.take_along_axis(ids, order, 1).reshape(2 * len(ids), -1)
        cloud = points[ids % count]
        padded = jnp.where((ids < count)[..., None], cloud, 100 * _APART)
        return Index(padded.swapaxes(1, 2), ids % count, cloud.min(1).T, cloud.max(1).T)

    def nearest(self, x: Array, k: int) -> tuple[Array, Array]:
        """The squared distances and ids [k] of the points nearest to x [D]."""
        points, low, high, x = jax.lax.stop_gradient((self.points, self.low, self.high, x))

        def closeness(leaf: Any) -> Any:
            # Differences, not the expanded square, which cancels far from the origin.
            return -sum((row - at) ** 2 for row, at in zip(points[leaf], x, strict=True))

        if len(points) == 1:
            scores, where = _top_k_of_many(closeness(0), k)
            return -scores, self.ids[0, where]

        def visit(search: tuple[Array, ...]) -> tuple[Array, ...]:
            box, scores, ids = search
            leaf = box.view(jnp.int32) & last
            scores, where = jax.lax.top_k(jnp.concatenate([scores, closeness(leaf)]), k)
            ids = jnp.concatenate([ids, self.ids[leaf]])[where]
            return jnp.where(boxes > box, boxes, jnp.inf).min(), scores, ids

        # Each box's gap is rounded down to hold its leaf's number in the last bits, since `min`
        # is far faster than `argmin`. The floor keeps those bits from being flushed to zero.
        outside = jnp.maximum(jnp.maximum(low - x[:, None], x[:, None] - high), 0)
        gaps, last = jnp.float32(jnp.maximum(sum(outside**2), 1e-30)), len(points) - 1
        tags = jnp.arange(len(points), dtype=jnp.int32)
        boxes = ((gaps.view(jnp.int32) & ~last) - len(points) + tags).view(jnp.float32)
        start: Any = boxes.min(), jnp.full(k, -jnp.inf), jnp.zeros(k, jnp.int32)
        _, scores, ids = jax.lax.while_loop(lambda s: s[0] < -s[1][-1], visit, start)
        return -scores, ids


def _top_k_of_many(scores: Array, k: int) -> tuple[Array, Array]:
    """`top_k` of [N] in two short steps: the best lie in the k runs with the best maxima."""
    run = math.isqrt(len(scores) // k)
    runs = jnp.pad(scores, (0, -len(scores) % run), constant_values=-jnp.inf).reshape(-1, run)
    chosen = jax.lax.top_k(runs.max(1), k)[1]
    best, where = jax.lax.top_k(runs[chosen].ravel(), k)
    return best, chosen[where // run] * run + where % run


class Neighborhood(Struct):
    """A fitted `NearestNeighbors`."""

    index: Index
    shift: Array
    factor: Array
    values: Array
    weights: Array
    policy: Array | None
    k: int

    def __call__(self, game: Game, state: State) -> tuple[Array, Array]:
        side, x, factor = view(game, state)
        side &= (self.index.points[:, -1] == _APART).any()  # or the fit did not know of two players
        point = _place(side[None], x[None], self.shift, self.factor)[0]
        distances, ids = self.index.nearest(point, self.k)
        weights = self.weights[ids] * (distances < _APART**2 / 2)[:, None]
        values = (weights * self.values[ids]).sum(0) / jnp.maximum(weights.sum(0), 1e-30)
        values = jnp.where(jnp.isfinite(x).all(), values, jnp.nan)
        if self.policy is None:
            return values * factor, jnp.zeros(game.num_actions)
        votes = jnp.where(weights.max(1, keepdims=True) > 0, self.policy[ids], 0).mean(0)
        return values * factor, jnp.log(votes + 1e-9)
