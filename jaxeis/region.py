"""Find where a game's states lie, and lay a lattice over them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch, rules
from .core import Game, State
from .explore import wander
from .lattice import Lattice, view
from .regress import MAX_DIMENSIONS, MAX_NODES
from .seeds import nth_key

SAMPLES, WALKERS = 2**14, 2**10


@dataclasses.dataclass(frozen=True)
class Region:
    """N live states seen in a game, on the host.

    Attributes:
        side, features: [N] and [N, D], as regressors see them.
        sampled: [N], the states that came from `sample_state`.
        usual: [N], those and the states that good play visits; the lattice's core covers them.
    """

    states: State
    side: np.ndarray
    features: np.ndarray
    sampled: np.ndarray
    usual: np.ndarray
    sides: int
    transitions: int

    @functools.cached_property
    def _boxes(self) -> Any:
        """[4, P, D]: the lowest state, the core's two ends, and the highest state."""
        boxes = np.zeros((4, self.sides, self.features.shape[1]))
        for side in np.unique(self.side).astype(int):
            every = self.features[self.side == side]
            usual = self.features[(self.side == side) & self.usual]
            usual = usual if len(usual) else every
            first, low, high, last = every.min(0), usual.min(0), usual.max(0), every.max(0)
            near = np.where(high > low, (high - low) / 4, np.inf)  # too little to need a tail
            low = np.where(low - first <= near, first, low)
            boxes[:, side] = first, low, np.where(last - high <= near, last, high), last
        return boxes

    @functools.cached_property
    def whole(self) -> np.ndarray:
        """[D], the features that are always integers."""
        return (self.features == np.rint(self.features)).all(0)

    @property
    def open(self) -> bool:
        """Whether play leaves the usual states far behind."""
        first, low, high, last = self._boxes
        return bool((first < low).any() or (high < last).any())

    def _axes(self, cells: int) -> tuple[Any, ...]:
        first, low, high, last = self._boxes
        counted = (self.whole & (last - first <= 4 * cells)) | (first == last)
        low, high = np.where(counted, first, low), np.where(counted, last, high)
        reach = np.stack([low - first, last - high]) / np.where(high > low, high - low, 1)
        tails = np.ceil(cells / 8 * np.log1p(4 * reach).clip(max=4)).astype(np.int32)
        return low, high, np.where(counted, last - first, cells).astype(np.int32), tails, reach

    def shape(self, cells: int) -> np.ndarray:
        """Nodes along each axis, [P, D]."""
        _, _, core, tails, _ = self._axes(cells)
        return core + 1 + tails.sum(0)

    def nodes(self, cells: int) -> float:
        return self.shape(cells).prod(1, dtype=float).sum()

    def lattice(self, cells: int) -> Lattice:
        if self.nodes(cells) > MAX_NODES:
            raise ValueError(f"{cells} cells on each axis make more than {MAX_NODES:,} nodes.")
        low, high, core, tails, reach = self._axes(cells)
        return Lattice(low, high, core, *((tails, reach) if tails.any() else ()))


@batch.brief
def _walk(key: Array, game: Game, model: Any, items: tuple[State, Array]) -> Any:
    """From states and their numbers of moves: where each walk ends, and the moves that it made."""

    def logits(state: State) -> Array:
        return jnp.zeros(game.num_actions) if model is None else model(game, state)[1]

    def seen(state: State) -> Any:
        side, x, _ = view(game, state)
        return (state, side, x), ~rules.terminal(game, state) & jnp.isfinite(x).all()

    states, made = wander(key, game, items[0], logits, float(model is None), items[1])
    return *jax.vmap(seen)(states), made


def _walks(key: Array, game: Game, starts: State, model: Any) -> tuple[Any, int]:
    """Where short and long walks end, and the simulator calls that they took."""
    horizon = min(1000, 10 / max(1 - float(game.discount), 1e-9))  # later states weigh nothing
    horizon /= 1 if model is None else 4
    found, calls = [], 0
    for k, longest in enumerate((1, 2, horizon / 16, horizon / 4, horizon)):
        rows = np.arange(k * WALKERS, (k + 1) * WALKERS) % batch.size(starts)
        moves = np.ceil(np.linspace(1e-3, longest, WALKERS)).astype(np.int32)
        items = batch.take(starts, rows), moves
        seen, live, made = jax.device_get(_walk(nth_key(key, k), game, model, items))
        found.append(batch.take(seen, live))
        calls += WALKERS * int(made.max())
    return batch.concatenate(found), calls


def survey(key: Array, game: Game) -> Region:
    """The sampled states, and wherever random play takes them."""
    if game.mover_view or rules.num_features(game) > MAX_DIMENSIONS:
        raise ValueError(
            f"A lattice takes up to {MAX_DIMENSIONS} features, without mover_view; "
            f"{type(game).__name__} has {rules.num_features(game)}."
        )
    items = batch.sample_on_host(nth_key(key, -1), game, SAMPLES), np.zeros(SAMPLES, np.int32)
    seen, live, _ = batch.map_on_host(functools.partial(_walk, key, game, None), items, WALKERS)
    sampled = batch.take(seen, live)
    if not live.any():
        raise ValueError(f"{type(game).__name__}.sample_state gives no live, finite state.")
    walked, calls = _walks(key, game, sampled[0], None)
    states, side, features = batch.concatenate([sampled, walked])
    first = np.arange(len(side)) < len(sampled[1])
    return Region(states, side, features, first, first, rules.sides(game), calls)


def follow(key: Array, game: Game, region: Region, model: Any) -> Region:
    """The region with its core grown to hold the states that the model's policy visits."""
    walked, calls = _walks(key, game, batch.take(region.states, region.sampled), model)
    states, side, features = batch.concatenate(
        [(region.states, region.side, region.features), walked]
    )
    # A few walks may run away under a coarse policy; the tails are for those.
    low, high = np.quantile(walked[2], [0.01, 0.99], axis=0)
    sampled = np.pad(region.sampled, (0, len(walked[1])))
    usual = sampled.copy()
    usual[len(region.side) :] = ((low <= walked[2]) & (walked[2] <= high)).all(1)
    return Region(states, side, features, sampled, usual, region.sides, region.transitions + calls)
