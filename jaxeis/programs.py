"""Traced functions, told apart by what they compute.

`jit` knows a function by its identity, so it goes on using a global, a closure or an object's
attribute as it was at the first call. A `Program` is known by its operations and constants.
"""

import dataclasses
import gc
import hashlib
import re
import sys
import types
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

# Nobody rebinds the names in these packages, and following them would reach all of Python.
_STABLE = {"jax", "jaxlib", "jaxeis", "numpy", "scipy", "flax", "optax", *sys.stdlib_module_names}
_MAX_REACH = 20_000  # objects; to look at more would take longer than to trace afresh


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function, without the arrays that it closes over.

    Attributes:
        source: What it was traced from, since rules for derivatives do not show in the text.
        text: Its operations, and the constants of any jitted function inside it.
    """

    source: Any
    text: str
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    structure: Any = dataclasses.field(compare=False, repr=False)

    @staticmethod
    def of(
        function: Callable[..., Any], *specs: Any, source: Any = ()
    ) -> tuple["Program", list[Any]]:
        """The function as it is now, and the arrays that it closes over."""
        closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*specs)
        text = str(closed.jaxpr) + "".join(map(digest, _inner_constants(closed.jaxpr)))
        # Copies: while its own conversion of a NumPy array lives, JAX misses changes in place.
        constants = [x.copy() if isinstance(x, np.ndarray) else x for x in closed.consts]
        jaxpr = closed.replace(consts=constants).jaxpr
        return Program(source, text, jaxpr, jax.tree.structure(shapes)), constants

    def __call__(self, constants: Iterable[Any], *arguments: Any) -> Any:
        pairs = zip(jax.tree.leaves(arguments), self.jaxpr.invars, strict=True)
        leaves = [x if is_key(x) else jnp.asarray(x, var.aval.dtype) for x, var in pairs]
        results = jax.core.eval_jaxpr(self.jaxpr, list(constants), *leaves)
        return jax.tree.unflatten(self.structure, map(jnp.asarray, results))


def _inner_constants(jaxpr: Any) -> Iterator[Any]:
    """The arrays that a jaxpr's text leaves out, other than its own constants."""
    for equation in jaxpr.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, Literal) and np.ndim(x.val))
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from getattr(inner, "consts", ())
                yield from _inner_constants(inner)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def on_host(array: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def digest(value: Any) -> str:
    """A hash of a text or an array. A tracer has no value to hash, so it equals nothing."""
    if isinstance(value, jax.core.Tracer):
        return uuid.uuid4().hex
    data = value.encode() if isinstance(value, str) else on_host(value).tobytes()
    return hashlib.sha256(data).hexdigest()


def without_addresses(text: str) -> str:
    """A program's text as another process would print it."""
    return re.sub(r"0x[0-9a-f]{6,}", "", text)


class Reach:
    """Every Python object that some code can read, to tell cheaply that none has changed."""

    def __init__(self, roots: list[Any]) -> None:
        self.roots = roots
        self.objects, self.contents = _reachable(roots)

    def unchanged(self) -> bool:
        objects, contents = _reachable(self.roots)
        same = len(objects) == len(self.objects) <= _MAX_REACH and contents == self.contents
        return same and all(a is b for a, b in zip(objects, self.objects, strict=True))


def _reachable(roots: list[Any]) -> tuple[list[Any], list[int]]:
    """The objects, in a fixed order, and checksums of the NumPy arrays among them."""
    objects, contents, seen = list(roots), [], set()
    for item in objects:  # it grows as it is read
        if type(item) in (str, int, float, bool, types.NoneType) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            contents.append(zlib.crc32(item.tobytes()))
        elif len(objects) <= _MAX_REACH:
            objects += _readable_from(item)
    return objects, contents


def _is_stable(module: Any) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in _STABLE


def _readable_from(item: Any) -> list[Any]:
    if isinstance(item, types.FunctionType):
        found = [item.__code__, item.__defaults__, item.__kwdefaults__, *(item.__closure__ or ())]
        if _is_stable(item.__globals__.get("__name__")):
            return found
        return found + _named(item.__globals__, _names(item.__code__))
    if isinstance(item, type):
        owned = (cls for cls in item.__mro__ if not _is_stable(cls.__module__))
        return [x for cls in owned for name, x in vars(cls).items() if _is_read(name)]
    if isinstance(item, types.ModuleType):
        named = {} if _is_stable(item.__name__) else vars(item)
        return [x for name, x in named.items() if _is_read(name)]
    return [] if isinstance(item, jax.Array | types.CodeType) else gc.get_referents(item)


def _is_read(name: str) -> bool:
    return not name.startswith("__") or name in ("__call__", "__getitem__", "__getattr__")


def _names(code: types.CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *(name for x in inner for name in _names(x))]


def _named(scope: dict[str, Any], names: list[str]) -> list[Any]:
    """The globals with these names. Of a module, only the attributes that are named too."""
    found = []
    for name in names:
        value = scope.get(name)
        if not isinstance(value, types.ModuleType):
            found += [] if value is None else [value]
        elif not _is_stable(value.__name__):
            found += _named(vars(value), [other for other in names if other != name])
    return found
