"""Find a state of the game for each node of a grid."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch, rules
from .batch import BLOCK
from .core import Game, State, overrides
from .region import Axes, Region, positions
from .walk import Visited, look_on_host


class Placement(NamedTuple):
    """The states [S] at the `valid` [N] nodes of a grid.

    A node that is no live state of its own player takes the nearest one that is. Otherwise an
    ending, or the other player's values, would blur into the states around it.
    """

    axes: Axes
    states: State
    valid: np.ndarray

    def by_side(self, array: np.ndarray) -> list[np.ndarray]:
        """An array [N, ...] over the nodes, in the shape of each player's grid."""
        shapes = [tuple(map(len, side)) for side in self.axes]
        parts = np.split(array, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        return [x.reshape(shape + x.shape[1:]) for x, shape in zip(parts, shapes, strict=True)]

    def nearest(self, marked: np.ndarray) -> np.ndarray:
        """For each node [N], the nearest `marked` one of its player; -1 if there is none."""
        pairs = zip(self.by_side(np.arange(len(marked))), self.by_side(marked), strict=True)
        found = [x.ravel()[_nearest(own)] if own.any() else np.full(x.size, -1) for x, own in pairs]
        return np.concatenate(found)

    def alias(self) -> np.ndarray:
        """The state [N] that stands for each node; S, the ending, if its player has none."""
        return np.append(np.cumsum(self.valid) - 1, self.valid.sum())[self.nearest(self.valid)]

    def keeping(self, kept: np.ndarray) -> "Placement":
        """With only these states [S]."""
        valid = self.valid.copy()
        valid[self.valid] = kept
        return Placement(self.axes, batch.take(self.states, kept), valid)


def place(game: Game, region: Region, axes: Axes) -> Placement:
    states, valid, whole = [], [], region.whole
    for side, knots in enumerate(axes):
        shape, seen = tuple(map(len, knots)), batch.take(region.seen, region.seen.side == side)
        if not len(seen.live):
            valid.append(np.zeros(np.prod(shape), bool))
            continue
        wanted = np.stack(np.meshgrid(*knots, indexing="ij"), -1).reshape(-1, len(shape))
        if overrides(game, "features"):
            owner = np.full(shape, -1)
            owner[tuple(np.rint(positions(knots, seen.features)).astype(int).T)] = range(
                len(seen.live)
            )
            guesses = _with_copies(seen, owner.ravel()[_nearest(owner >= 0)], wanted)
            scale = np.array([np.ptp(axis) / len(axis) or 1 for axis in knots])
            nodes = batch.map_on_host(
                functools.partial(_project, game, scale), (guesses, wanted), BLOCK
            )
        else:
            nodes = rules.unflatten(game, wanted)
        live, features, actual = batch.map_on_host(lambda x: look_on_host(game, x), nodes, BLOCK)
        # A state may lie a cell from its node, as on a circle; no integer may stand for another.
        off = abs(positions(knots, features) - np.indices(shape).reshape(len(shape), -1).T)
        good = live & (actual == side) & (off <= np.where(whole, 0.49, 1)).all(1)
        if not good.any():
            good[0], nodes = True, batch.take(seen.states, np.zeros(len(good), int))
        states.append(batch.take(nodes, good))
        valid.append(good)
    return Placement(axes, batch.concatenate(states), np.concatenate(valid))


def _with_copies(seen: Visited, rows: np.ndarray, wanted: np.ndarray) -> State:
    """Seen states [N], with each coordinate that is itself a feature set to the wanted [N, D]."""

    def adjusted(leaf: np.ndarray) -> np.ndarray:
        flat = leaf.reshape(len(leaf), -1)
        copies = (flat[:, :, None] == seen.features[:, None]).all(0) & (flat != flat[0]).any(0)[
            :, None
        ]
        found = np.where(copies.any(1), wanted[:, copies.argmax(1)], flat[rows])
        return found.astype(leaf.dtype).reshape(-1, *leaf.shape[1:])

    return jax.tree.map(adjusted, seen.states)


def _nearest(marked: np.ndarray) -> np.ndarray:
    """For each node, the flat index of the nearest marked one."""
    if marked.all():
        return np.arange(marked.size)
    from scipy.ndimage import distance_transform_edt

    where = distance_transform_edt(~marked, return_distances=False, return_indices=True)
    return np.ravel_multi_index(tuple(where), marked.shape).ravel()


@batch.brief
def _project(game: Game, scale: Array, items: Any) -> State:
    """From guesses [N], the states whose features are closest to the wanted ones [N, D]."""

    def one(guess: State, wanted: Array) -> State:
        leaves, structure = jax.tree.flatten(guess)
        free = [k for k, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]

        def state(values: dict[int, Array]) -> State:
            return jax.tree.unflatten(structure, [values.get(k, x) for k, x in enumerate(leaves)])

        def descend(_: int, values: dict[int, Array]) -> dict[int, Array]:
            # Gauss-Newton, one leaf at a time, with the step length that is best to first order.
            for k in free:
                miss, pull = jax.linearize(
                    lambda x, k=k, values=values: (
                        (rules.features(game, state(values | {k: x})) - wanted) / scale
                    ),
                    values[k],
                )
                (slope,) = jax.linear_transpose(pull, values[k])(miss)
                length = (slope**2).sum() / jnp.maximum((pull(slope) ** 2).sum(), 1e-30)
                values = values | {k: values[k] - length.astype(slope.dtype) * slope}
            return values

        return state(jax.lax.fori_loop(0, 12, descend, {k: leaves[k] for k in free}))

    return jax.vmap(one)(*items)
