"""What a regressor is, and the grid regressor."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .core import Game, State
from .lattice import Lattice, Surface, view
from .rules import sides
from .struct import Struct, is_concrete

MAX_DIMENSIONS, MAX_NODES = 6, 2**24


class Examples(NamedTuple):
    """N labelled states.

    Attributes:
        states: [N].
        values: [N, K], the maximizer's: a value (K = 1), or one for each action.
        weights: [N, K]; 0 where a value is missing.
        policy: [N, A] probabilities, or None.
    """

    states: State
    values: Array
    weights: Array
    policy: Array | None = None


class Regressor(Protocol):
    """Fits models: pytrees such that `model(game, state)` gives values [K] and logits [A]."""

    def init(self, key: Array, game: Game, pilot: State, like: Examples) -> Any:
        """A model worth 0 everywhere, for examples shaped as `like`, on states like `pilot`."""

    def fit(self, key: Array, game: Game, model: Any, examples: Examples) -> Any:
        """The model refitted, with the same shapes."""


def viewed(game: Game, examples: Examples) -> tuple[Array, Array, Array]:
    """Sides [N], features [N, D] and values [N, K] as regressors see them; missing ones are 0."""
    side, x, factor = jax.vmap(lambda state: view(game, state))(examples.states)
    known = examples.weights > 0
    values = jnp.where(known, examples.values * factor[:, None], 0)
    return side, jnp.where(known.any(1, keepdims=True), x, 0), values


def moments(x: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """The mean and scale of the columns of x [N, D]. A constant column gets a scale of 0."""
    weights = jnp.ones_like(x) if weights is None else weights
    total = jnp.maximum(weights.sum(0), 1e-30)
    mean = (weights * x).sum(0) / total
    variance = (weights * (x - mean[None]) ** 2).sum(0) / total
    varies = variance > (1e-6 * mean) ** 2
    return mean, jnp.where(varies, jnp.sqrt(jnp.where(varies, variance, 1)), 0)


def standardiser(x: Array) -> tuple[Array, Array]:
    """The shift and the factor [D] that standardise x [N, D]."""
    mean, scale = moments(x)
    return mean, 1 / jnp.where(scale > 0, scale, 1)


class Grid(Struct):
    """A table over the features, one for each player, in up to six dimensions.

    Attributes:
        cells: Cells along each axis: one number, or one for each axis. Default: 32 in one
            dimension, and fewer in more. Integer features that fit get a node each.
        bounds: (low, high), each a number, [D], or [2, D] with the maximizer's first.
            Default: found from the game's states. Values stay constant past the bounds.
        interpolate: Fit a multilinear surface by least squares. False gives the paper's cell
            averages. Either way, empty cells are filled from their neighbours.
    """

    cells: int | tuple[int, ...] | None = None
    bounds: Any = None
    interpolate: bool = True

    def __post_init__(self) -> None:
        if self.cells is not None:
            cells = np.atleast_1d(self.cells)
            if cells.dtype.kind != "i" or cells.min() < 1:
                raise ValueError(f"Grid.cells must hold positive ints, not {self.cells!r}.")
            vars(self)["cells"] = tuple(cells.tolist())
        if self.bounds is not None:
            low, high = vars(self)["bounds"] = tuple(jnp.asarray(x, float) for x in self.bounds)
            if is_concrete(self.bounds) and not np.less(low, high).all():
                raise ValueError(f"Grid.bounds must be (low, high), not {self.bounds}.")

    def _cells(self, dimensions: int) -> tuple[int, ...]:
        if dimensions > MAX_DIMENSIONS:
            raise ValueError(
                f"Grid takes up to {MAX_DIMENSIONS} features, and this game has {dimensions}; "
                "use Neural or NearestNeighbors."
            )
        cells: Any = self.cells or ((32, 16, 7, 4, 3, 2)[dimensions - 1],)
        cells = cells * dimensions if len(cells) == 1 else cells
        if len(cells) != dimensions:
            raise ValueError(f"Grid.cells is {cells}, but the game has {dimensions} features.")
        if math.prod(n + 1 for n in cells) > MAX_NODES:
            raise ValueError(f"A grid of {cells} cells has more than {MAX_NODES:,} nodes.")
        return cells

    def lattice(self, game: Game, pilot: State) -> Lattice:
        """The nodes, on the given bounds or around the pilot states."""
        side, x, _ = jax.vmap(lambda state: view(game, state))(pilot)
        shape = (sides(game), x.shape[1])
        cells = jnp.broadcast_to(jnp.array(self._cells(x.shape[1]), jnp.int32), shape)
        if self.bounds is not None:
            low, high = (jnp.broadcast_to(end, shape) for end in self.bounds)
            return Lattice(low, high, cells)
        own = jnp.stack([~side, side])[: shape[0], :, None]
        own |= ~own.any(1, keepdims=True)
        low, high = (
            jnp.where(own, x[None], jnp.inf).min(1),
            jnp.where(own, x[None], -jnp.inf).max(1),
        )
        whole = (x == jnp.round(x)).all(0)[None] & (high - low + (not self.interpolate) <= cells)
        # The extremes of a sample fall just short of the true ends, where states often pile up.
        margin = 2 * (high - low) / own.sum(1)
        low = jnp.where(whole, low - 0.5 * (not self.interpolate), low - margin)
        high = jnp.where(whole, low + cells, high + margin)
        return jax.lax.stop_gradient(Lattice(low, high, cells))

    def init(self, key: Array, game: Game, pilot: State, like: Examples) -> Surface:
        lattice = self.lattice(game, pilot)
        nodes = math.prod(self._shape(lattice))
        policy = None if like.policy is None else jnp.ones((nodes, game.num_actions))
        return Surface(lattice, jnp.zeros((nodes, like.values.shape[1])), policy, self.interpolate)

    def _shape(self, lattice: Lattice) -> tuple[int, ...]:
        return len(lattice.low), *(n + 1 for n in self._cells(lattice.low.shape[1]))

    def fit(self, key: Array, game: Game, model: Surface, examples: Examples) -> Surface:
        side, x, values = viewed(game, examples)
        nodes, shares = jax.vmap(model.lattice.stencil)(side, x)
        if not self.interpolate:
            nodes, shares = nodes[:, :1], jnp.ones_like(shares[:, :1])
        design = _Design(nodes, shares, self._shape(model.lattice))
        # Least squares may overshoot. This much slack still leaves each iteration a contraction.
        slack = (1 - game.discount) / 4 if self.interpolate else None
        table = jax.vmap(design.solve, (1, 1, None), 1)(values, examples.weights, slack)
        if examples.policy is None:
            return model.replace(values=table)
        live = examples.weights.max(1)
        policy = jnp.where(live[:, None] > 0, examples.policy, 0)
        votes = jax.vmap(design.spread, 1, 1)(policy) + 1e-9
        return model.replace(values=table, policy=votes / votes.sum(1, keepdims=True))


class _Design(NamedTuple):
    """The linear map from a table to N examples: their nodes and shares, each [N, C]."""

    nodes: Array
    shares: Array
    shape: tuple[int, ...]

    def read(self, table: Array) -> Array:
        return (table[self.nodes] * self.shares).sum(1)

    def spread(self, amounts: Array) -> Array:
        """The transpose of `read`."""
        table = jnp.zeros(math.prod(self.shape))
        return table.at[self.nodes].add(amounts[:, None] * self.shares)

    def roughness(self, table: Array) -> Array:
        """The gradient of half the squared differences between neighbours on one side."""

        def energy(table: Array) -> Any:
            cube = table.reshape(self.shape)
            return sum((jnp.diff(cube, axis=k) ** 2).sum() for k in range(1, cube.ndim)) / 2

        return jax.grad(energy)(table)

    def solve(self, values: Array, weights: Array, slack: Any) -> Array:
        """The table for values [N]: least squares, or with no slack, the cells' means."""
        weights = weights / jnp.maximum(weights.max(), 1e-30)
        mass = self.spread(weights)
        seen = mass > 1e-6
        means = jnp.zeros_like(mass)
        for _ in range(2 if slack is None else 1):  # again, to mend a long float32 sum
            means += self.spread(weights * (values - self.read(means))) / jnp.where(seen, mass, 1)
        by_side = jnp.stack([means * mass, mass]).reshape(2, self.shape[0], -1).sum(2)
        fill = jnp.repeat(by_side[0] / jnp.maximum(by_side[1], 1e-6), math.prod(self.shape[1:]))
        start = jnp.where(seen, means, fill)

        smooth, ridge = 1e-2, 1e-5  # enough to settle the nodes that few examples touch
        diagonal = mass + smooth * 2 * (len(self.shape) - 1)

        def normal(table: Array) -> Array:
            data = mass * table if slack is None else self.spread(weights * self.read(table))
            return data + smooth * self.roughness(table) + ridge * table

        change, _ = jax.scipy.sparse.linalg.cg(
            normal,
            self.spread(weights * (values - self.read(start))) - smooth * self.roughness(start),
            M=lambda t: t / diagonal,
            tol=1e-4,
            maxiter=32,
        )
        if slack is None:
            return jnp.where(seen, means, start + change)
        known = jnp.where(weights > 0, values, values[weights.argmax()])
        low, high = known[known.argmin()], known[known.argmax()]
        return jnp.clip(start + change, low - slack * (high - low), high + slack * (high - low))
