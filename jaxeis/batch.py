"""Batching, chunking and sharding over states."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from . import rules
from .core import Game, State
from .seeds import nth_key
from .struct import is_concrete

BLOCK = 4096  # states in a call from the host


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def as_states(game: Game, states: State) -> tuple[State, tuple[int, ...]]:
    """States as arrays of the game's dtypes, and their batch shape."""
    spec = rules.state_spec(game)
    structure: Any = jax.tree.structure(spec)
    expected = f"One state of {type(game).__name__} is {{}}, after any batch axes"
    try:
        given = structure.flatten_up_to(states)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{expected.format(rules.describe(spec))}: {error}") from None
    leaves, batches = [], set()
    for leaf, like in zip(given, jax.tree.leaves(spec), strict=True):
        if not isinstance(leaf, Array):
            leaf = np.asarray(leaf) if is_concrete(leaf) else jnp.asarray(leaf)
        if leaf.dtype != like.dtype:
            cast = leaf.astype(like.dtype)
            if not jnp.issubdtype(like.dtype, jnp.inexact) and not _lossless(leaf, cast):
                raise TypeError(
                    f"{expected.format(rules.describe(spec))}; these {leaf.dtype} do not fit."
                )
            leaf = cast
        rank = leaf.ndim - like.ndim
        batches.add(leaf.shape[:rank] if rank >= 0 and leaf.shape[rank:] == like.shape else None)
        leaves.append(leaf)
    states, batch = jax.tree.unflatten(structure, leaves), batches.pop()
    if batches or batch is None:
        raise ValueError(f"{expected.format(rules.describe(spec))}; got {rules.describe(states)}.")
    return states, batch


def _lossless(given: Any, cast: Any) -> bool:
    if is_concrete(given) and is_concrete(cast):
        return np.array_equal(given, cast)
    return not jnp.issubdtype(given.dtype, jnp.inexact)


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def choose(xp: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """`where` for pytrees of NumPy or JAX arrays; the condition's axes are the leading ones."""

    def where(a: Any, b: Any) -> Any:
        return xp.where(xp.asarray(condition)[(..., *[None] * (a.ndim - np.ndim(condition)))], a, b)

    return jax.tree.map(where, chosen, other)


def pick_row(table: Array, side: Array) -> Array:
    """`table[side]` for one or two players, as a select: a gather would not vectorise."""
    return table[0] if len(table) == 1 else jnp.where(side, table[1], table[0])


def size(tree: Any) -> int:
    """The length of the leading axis."""
    return len(jax.tree.leaves(tree)[0])


def reshape(tree: Any, rank: int, shape: tuple[int, ...]) -> Any:
    """Give the first `rank` axes of every leaf this shape."""
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[rank:]), tree)


def map_blocks(
    function: Callable[..., Any],
    items: Any,
    batch: tuple[int, ...],
    block: int,
    mesh: Mesh | None = None,
    shared: tuple[Any, ...] = (),
) -> Any:
    """Apply `function(positions [B], items [B], *shared)` to blocks of about `block` items.

    The items and results have leading axes `batch`. With a mesh, each device takes its own
    share of the blocks and talks to no other; arrays must then come through `shared`.
    """
    total, devices = math.prod(batch), mesh.size if mesh else 1
    items = reshape(items, len(batch), (total,))
    if total == 0:
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), items)
        shapes = jax.eval_shape(function, jnp.zeros(1, jnp.int32), one, *shared)
        return jax.tree.map(lambda x: jnp.zeros((*batch, *x.shape[1:]), x.dtype), shapes)
    share = -(-total // devices)
    rounds = -(-share // block)
    block = -(-share // rounds)
    if rounds > 1 and block > 32:  # whole vector registers
        block = -(-block // 32) * 32
        rounds = -(-share // block)
    padded = devices * rounds * block

    def pad(x: Array) -> Array:
        return jnp.concatenate([x, jnp.broadcast_to(x[:1], (padded - total, *x.shape[1:]))])

    def in_turn(positions: Array, items: Any, shared: Any) -> Any:
        if rounds == 1:
            return function(positions, items, *shared)
        blocks = reshape((positions, items), 1, (rounds, block))
        return reshape(
            jax.lax.map(lambda pair: function(*pair, *shared), blocks), 2, (rounds * block,)
        )

    run = in_turn
    if mesh:
        mesh, spec = _automatic(mesh), PartitionSpec(mesh.axis_names)
        run = jax.shard_map(
            in_turn,
            mesh=mesh,
            in_specs=(spec, spec, PartitionSpec()),
            out_specs=spec,
            check_vma=False,
        )
    items = jax.tree.map(pad, items) if padded > total else items
    results = run(jnp.arange(padded, dtype=jnp.int32), items, shared)
    return reshape(take(results, slice(total)), 1, batch)


def map_states(
    function: Callable[..., Any],
    items: Any,
    batch: tuple[int, ...],
    mesh: Mesh | None = None,
    shared: tuple[Any, ...] = (),
) -> Any:
    """`function(item, *shared)` over leading axes `batch`, in bounded memory."""

    def each(_positions: Array, items: Any, *shared: Any) -> Any:
        return jax.vmap(lambda item: function(item, *shared))(items)

    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(batch) :], x.dtype), items)
    block = lanes(footprint(lambda item: function(item, *shared), one))
    return map_blocks(each, items, batch, block, mesh, shared)


def map_on_host(function: Callable[[Any], Any], items: Any, block: int) -> Any:
    """NumPy results of a jitted function of `block` items, so that any number compile once."""
    total = size(items)
    rows = np.minimum(np.arange(-(-total // block) * block), total - 1).reshape(-1, block)
    parts = jax.device_get([function(take(items, part)) for part in rows])
    return take(concatenate(parts), slice(total))


def brief(function: Callable[..., Any]) -> Any:
    """`jit` for a function that the host calls, and that takes longer to compile than to run."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    if jax.__version_info__ < (0, 11):  # its older emitters compile in half the time
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, compiler_options=options)


@brief
def _sample_block(key: Array, game: Game, index: Array) -> State:
    return rules.sample(nth_key(key, index), game, BLOCK)


def sample_on_host(key: Array, game: Game, count: int) -> State:
    """NumPy states [count] from `sample_state`. Any count compiles once."""
    blocks = [_sample_block(key, game, np.int32(k)) for k in range(-(-count // BLOCK))]
    return take(concatenate(jax.device_get(blocks)), slice(count))


def concatenate(trees: list[Any], xp: Any = np) -> Any:
    return jax.tree.map(lambda *parts: xp.concatenate(parts), *trees)


def gather(tree: Any, mesh: Mesh | None) -> Any:
    """A full copy of sharded results on every device."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(_automatic(mesh), PartitionSpec()))


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def footprint(function: Callable[[Any], Any], argument: Any) -> int:
    """The elements in the largest array that `function` makes for each item of a batch."""
    marker = 1_000_003  # a batch size that no other axis has
    many = jax.tree.map(lambda x: jax.ShapeDtypeStruct((marker, *x.shape), x.dtype), argument)
    program = jax.make_jaxpr(jax.vmap(function))(many).jaxpr
    arrays = [*program.invars, *(out for equation in program.eqns for out in equation.outvars)]
    shapes = [getattr(array.aval, "shape", ()) for array in arrays]
    return max(math.prod(shape) // marker for shape in [(marker,), *shapes] if marker in shape)


def lanes(elements: int) -> int:
    """How many items of this footprint to process at once: a cache's worth, or a GPU's."""
    if on_cpu():
        return max(2**18 // elements, min(4096, 2**22 // elements), 1)
    return max(2**26 // elements, 1)


def fold(operation: Any, x: Any) -> Any:
    """Reduce the first axis with a ufunc such as `jnp.add`.

    On a CPU a short axis is unrolled: XLA would hand it to a library that is ten times slower.
    """
    if on_cpu() and len(x) <= 16:
        return functools.reduce(operation, x.__array_namespace__().unstack(x))
    return operation.reduce(x)


def broadcast_map(function: Callable[..., Any], rank: int, *arguments: Any) -> Any:
    """`vmap` over `rank` leading axes, sharing arguments along the axes where they have size 1."""
    leaves, structure = jax.tree.flatten(arguments)

    def over(depth: int, *parts: Array) -> Any:
        if depth == rank:
            return function(*jax.tree.unflatten(structure, parts))
        axes = [None if len(x) == 1 else 0 for x in parts]
        parts = tuple(x[0] if len(x) == 1 else x for x in parts)
        if 0 not in axes:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], over(depth + 1, *parts))
        return jax.vmap(lambda *xs: over(depth + 1, *xs), axes)(*parts)

    return over(0, *leaves)
