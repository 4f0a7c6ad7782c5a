"""Save and load with Orbax. Nothing is pickled, and loading runs no saved code.

A save is a folder with the arrays in `arrays/`, an Orbax checkpoint, and `jaxeis.json`, which
holds the format's number, a SHA-256 of the contents, and the tree that the arrays fit into.
"""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import (
    data,
    eis,
    exact,
    functions,
    gaussian,
    lattice,
    models,
    neighbors,
    neural,
    regress,
    reveal,
    support,
    train,
    vaml,
)
from .core import Game, Solution
from .freeze import freeze
from .programs import is_key, on_host
from .struct import Struct, fields_of, static_fields

VERSION = "0.2.0"  # raise it with each release: checkpoints compare traced code within one only
FORMAT = 2
INDEX = "jaxeis.json"

# These names, and their classes' fields, are part of the format.
_CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(Solution, functions.Value, functions.Policy, functions.Lookahead, exact.Lookup),
        *(lattice.Lattice, lattice.Knots, lattice.Surface, neighbors.Index, neighbors.Neighborhood),
        *(neural.Heads, train.Network, regress.Examples, data.Transitions),
        *(models.DiscreteGame, gaussian.GaussianGame, gaussian.Frame),
        *(eis.EISState, vaml.VAMLState, functions.FromQ, support.Supported, reveal.Revealed),
    )
}


class CheckpointError(ValueError):
    """A saved folder is damaged, newer than this version, or from something else."""


def is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | str)


def _is_ours(value: Any) -> bool:
    known = _CLASSES.get(type(value).__name__) is type(value)
    return known and all(is_plain(x) for _, x in _static(value))


def _static(value: Any) -> list[tuple[str, Any]]:
    return static_fields(value) if isinstance(value, Struct) else []


def _signature(value: Any) -> list[Any]:
    """What must match for the caller's object to take saved arrays: a type, and plain settings."""
    static = _static(value)
    paths = [
        jax.tree_util.keystr(path) for path, x in jax.tree.leaves_with_path(value) if is_array(x)
    ]
    return [type(value).__qualname__, [[name, repr(x)] for name, x in static if is_plain(x)], paths]


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def _encode(value: Any, arrays: list[np.ndarray], seen: dict[int, Any]) -> Any:
    """A JSON tree, with its arrays moved to `arrays`. An array that occurs twice is kept once."""

    def each(items: Any) -> dict[str, Any]:
        return {name: _encode(x, arrays, seen) for name, x in items}

    if is_array(value):
        if id(value) not in seen:
            kind = (
                str(jax.random.key_impl(value)) if is_key(value) else isinstance(value, jax.Array)
            )
            seen[id(value)] = {"array": len(arrays), "device": kind}
            arrays.append(on_host(value))
        return seen[id(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (tuple, list):
        return {type(value).__name__: [_encode(x, arrays, seen) for x in value]}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"dict": each(value.items())}
    if _is_ours(value) and isinstance(value, Struct):
        traced, static = value._layout[0], _static(value)
        fields = each((name, getattr(value, name)) for name in traced)
        return {"class": type(value).__name__, "fields": fields, "static": each(static)}
    if _is_ours(value):
        return {"class": type(value).__name__, "fields": each(value._asdict().items())}
    leaves = [_encode(x, arrays, seen) for x in jax.tree.leaves(value) if is_array(x)]
    return {"yours": _signature(value), "leaves": leaves}


def within(value: Any) -> Iterator[Any]:
    """An object, and everything that it holds."""
    yield value
    if isinstance(value, Struct):
        children = list(fields_of(value).values())
    else:
        children = jax.tree.leaves(value, is_leaf=lambda x: x is not value)
    for child in children:
        if child is not value:
            yield from within(child)


def _decode(node: Any, arrays: list[np.ndarray], parts: Any) -> Any:
    def each(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: _decode(x, arrays, parts) for name, x in fields.items()}

    if not isinstance(node, dict):
        return node
    if "array" in node:
        array, device = arrays[node["array"]], node["device"]
        if isinstance(device, str):
            return jax.random.wrap_key_data(jnp.asarray(array), impl=device)
        if device and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise CheckpointError(
                "It was saved with 64-bit arrays; enable jax_enable_x64 to load it."
            )
        return jnp.asarray(array) if device else array[()]
    for kind in tuple, list:
        if kind.__name__ in node:
            return kind(_decode(x, arrays, parts) for x in node[kind.__name__])
    if "dict" in node:
        return each(node["dict"])
    if "class" in node:
        cls, fields = _CLASSES[node["class"]], each(node["fields"])
        if "static" not in node:
            return cls(**fields)
        layout = tuple(fields), tuple(each(node["static"]).items())
        return cls._unflatten(layout, fields.values())
    saved = [_decode(x, arrays, parts) for x in node["leaves"]]
    for part in within(parts):
        if type(part).__qualname__ == node["yours"][0] and _signature(part) == node["yours"]:
            leaves, structure = jax.tree.flatten(part)
            if isinstance(part, Game) and list(map(np.shape, leaves)) != list(map(np.shape, saved)):
                continue
            filled = jax.tree.unflatten(
                structure, [saved.pop(0) if is_array(x) else x for x in leaves]
            )
            return freeze(filled) if isinstance(filled, Game) else filled
    name, settings, _ = node["yours"]
    raise CheckpointError(
        f"It needs the code of a matching {name} with {dict(settings)}. Pass that after the path, "
        "or the game, regressor or initial state that holds it."
    )


def hashed(tree: Any, chunks: Any = ()) -> str:
    digest = hashlib.sha256(json.dumps(tree).encode())
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _checksum(folder: Path, index: dict[str, Any]) -> str:
    files = (folder / name for name in index["files"])
    return hashed([index["arrays"], index["tree"]], (file.read_bytes() for file in files))


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # One process writes, so Orbax must not wait for the others.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _write_arrays(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    # Orbax reads a path as a pattern, so it is never given one of the user's.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _checkpointer().save(Path(scratch, "arrays"), arrays)
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(f"Cannot write in {scratch}; is the disk full? {error}") from error
        shutil.move(Path(scratch, "arrays"), folder)


def _read_arrays(folder: Path) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "arrays"), copy_function=shutil.copyfile)
        if not (copy / "manifest.ocdbt").exists():  # format 1, saved under a path with brackets
            shutil.copytree(copy / "ocdbt.process_0", copy, dirs_exist_ok=True)
        return _checkpointer().restore(copy)


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Save a `Solution`, a fitted model or a loop's state in a new folder.

    The folder appears whole or not at all. An existing one is never overwritten.
    """
    path = Path(path).absolute()
    if path.exists():
        raise FileExistsError(f"{path} exists; save under a new name, or remove it.")
    arrays: list[np.ndarray] = []
    tree = _encode(value, arrays, {})
    index = {"format": FORMAT, "arrays": [[str(x.dtype), x.shape] for x in arrays], "tree": tree}
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
    draft.mkdir(parents=True)
    try:
        # Orbax refuses empty arrays and empty trees.
        filled = {str(k): x for k, x in enumerate(arrays) if x.size} | {"format": np.array(FORMAT)}
        _write_arrays(draft / "arrays", filled)
        (draft / "arrays" / "commit_success.txt").write_text("")  # it names the local path
        files = sorted(x.relative_to(draft).as_posix() for x in draft.rglob("*") if x.is_file())
        index["files"] = files
        index["sha256"] = _checksum(draft, index)
        (draft / INDEX).write_text(json.dumps(index), "utf-8")
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def load(path: str | os.PathLike[str], *parts: Any) -> Any:
    """Load what `save` wrote.

    Code is not saved, so `parts` supply it: the game, and a `Neural` if it had your network, or
    for a loop's state, that loop's `init`. Their numbers are replaced by the saved ones.
    """
    path = Path(path).absolute()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    try:
        index = json.loads((path / INDEX).read_text("utf-8"))
        if index["format"] > FORMAT:
            raise CheckpointError(
                f"Its format is {index['format']}, newer than {FORMAT}; upgrade jaxeis."
            )
        if _checksum(path, index) != index["sha256"]:
            raise CheckpointError("It is damaged: its contents do not match their checksum.")
        stored = _read_arrays(path / "arrays")
        arrays = [
            np.asarray(stored[str(k)] if all(shape) else np.zeros(shape), jnp.dtype(dtype))
            for k, (dtype, shape) in enumerate(index["arrays"])
        ]
        return _decode(index["tree"], arrays, parts)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {path}. {error}") from None
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise CheckpointError(
            f"Cannot load {path}. It is damaged, or not from jaxeis: {error}"
        ) from error
