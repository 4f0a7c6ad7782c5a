"""The frozen, pytree dataclass behind every public object, and checks for its fields."""

import dataclasses
import inspect
import numbers
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

_NOT_FIELDS = "_layout", "_cache", "_code"
_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Static(float):
    """A float field that sets sizes, and so is not traced."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Struct:
    """Subclasses become frozen dataclasses and pytrees.

    Floats and arrays are traced; ints, strings and functions are static. Each class registers
    itself, because `register_dataclass` lets classes with equal fields share compiled code.
    """

    _layout: ClassVar[Any]  # each instance's traced names, and its static fields

    def __init_subclass__(cls) -> None:
        # A bare `name = value` would otherwise lose to the default of the inherited field.
        annotations = inspect.get_annotations(cls)
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            if name in vars(cls):
                annotations.setdefault(name, field.type)
        cls.__annotations__ = annotations
        dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
        _settle_after_init(cls)
        jax.tree_util.register_pytree_with_keys(cls, _with_keys, cls._unflatten, _flatten)

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    def _validate(self) -> None:
        """Raise if a field is out of range."""

    @classmethod
    def _unflatten(cls, layout: Any, children: Any) -> Self:
        self = object.__new__(cls)
        traced, static = layout
        vars(self).update(static, **dict(zip(traced, children, strict=True)), _layout=layout)
        return self


def fields_of(struct: Struct) -> dict[str, Any]:
    """Its traced and static fields. `_cache` is for what stays out of the pytree."""
    return {name: x for name, x in vars(struct).items() if name not in _NOT_FIELDS}


def static_fields(struct: Struct) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in struct._layout[1] if name not in _NOT_FIELDS]


def with_code(struct: Any, code: Any) -> Any:
    """A copy with `code` as part of its pytree structure; see `freeze`. Its fields keep their
    order, which a checkpoint's identity depends on."""
    (traced, static), copy = struct._layout, object.__new__(type(struct))
    fields = vars(struct) | vars(jax.tree.map(lambda x: x, struct))  # in containers of its own
    vars(copy).update(fields, _code=code, _layout=(traced, (*static, ("_code", code))))
    return copy


def _flatten(self: Any) -> tuple[list[Any], Any]:
    return [vars(self)[name] for name in self._layout[0]], self._layout


def _with_keys(self: Any) -> tuple[list[Any], Any]:
    keys = map(jax.tree_util.GetAttrKey, self._layout[0])
    return list(zip(keys, _flatten(self)[0], strict=True)), self._layout


def _settle_after_init(cls: Any) -> None:
    assign = cls.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            assign(self, *args, **kwargs)
        except dataclasses.FrozenInstanceError as error:
            raise TypeError(
                f"{type(self).__name__} is frozen, so it {error}. Annotate its fields in the class "
                "body, as in `price: float = 3.0`, and derive others with @property."
            ) from None
        types = {field.name: field.type for field in dataclasses.fields(self)}
        traced, static = [], []
        for name, given in fields_of(self).items():
            vars(self)[name] = value = _convert(name, given, types.get(name))
            if _is_traced(value):
                traced.append(name)
            else:
                static.append((name, value))
        vars(self)["_layout"] = tuple(traced), tuple(static)
        self._validate()

    __init__.__signature__ = inspect.signature(assign)  # type: ignore[attr-defined]
    cls.__init__ = __init__


def _is_traced(value: Any) -> bool:
    if isinstance(value, Struct | dict | list | jax.tree_util.Partial):
        return True
    if isinstance(value, Static):
        return False
    return any(isinstance(leaf, (*_ARRAYS, float)) for leaf in jax.tree.leaves(value))


def _convert(name: str, value: Any, annotation: Any) -> Any:
    """One form for each value, so that 1, 1.0 and `np.float32(1)` compile once."""
    if isinstance(value, Struct):
        return value
    if annotation in (float, "float"):
        if isinstance(value, str):
            raise TypeError(f"{name} must be a number, not {value!r}.")
        return value if value is None else as_number(value)
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, list):
        numeric = all(isinstance(x, (numbers.Number, *_ARRAYS)) for x in jax.tree.leaves(value))
        nested = all(isinstance(x, (numbers.Number, list, *_ARRAYS)) for x in value)
        value = jnp.asarray(value) if numeric and nested else tuple(value)
    # An object that needs no change is kept, so that an update in place, as NNX makes, is seen.
    ready = all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return jax.tree.map(_leaf, value) if _is_traced(value) and not ready else value


def as_number(value: Any) -> Any:
    """What a field annotated `float` holds."""
    if isinstance(value, jax.Array):
        return jnp.asarray(value, jnp.result_type(float))
    return _leaf(np.asarray(value, float))


def _leaf(value: Any) -> Any:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value
    array = np.asarray(value)
    # Scalars stay in float64 on the host: the exact solver needs every digit of a discount.
    if array.ndim == 0:
        return np.float64(array) if array.dtype.kind == "f" else array
    return jnp.asarray(array)


def is_concrete(tree: Any) -> bool:
    """False where `jit`, `vmap` or `grad` hides the numbers."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_count(owner: Any, *names: str, least: int = 1) -> None:
    """Each named field must be a Python int of at least `least`."""
    for name in names:
        value = getattr(owner, name)
        if type(value) is not int or value < least:
            raise ValueError(
                f"{type(owner).__name__}.{name} must be an int of at least {least}, not {value!r}."
            )


def check_range(owner: Any, *names: str, low: float = 0, high: float = np.inf) -> None:
    """Each named field must lie in [low, high], where its numbers can be seen."""
    for name in names:
        value = getattr(owner, name)
        if is_concrete(value):
            array = np.asarray(value, float)
            if not np.all((array >= low) & (array <= high)):
                raise ValueError(
                    f"{type(owner).__name__}.{name} must be in [{low}, {high}], not {value}."
                )
