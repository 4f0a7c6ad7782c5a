"""Save a run as it goes, and resume it."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .storage import CheckpointError, hashed, is_array, is_plain, load, on_host, save
from .struct import Struct, fields_of


def _identify(value: Any) -> Any:
    """A JSON description of a run's key, settings and game."""
    if isinstance(value, Struct):
        fields = fields_of(value)
        return [type(value).__qualname__, {name: _identify(x) for name, x in fields.items()}]
    if is_array(value):
        return hashed(value.shape, [on_host(jnp.asarray(value)).tobytes()])
    if is_plain(value) or isinstance(value, float):
        return repr(value)
    if (
        dataclasses.is_dataclass(value)
        and not isinstance(value, type)
        and jax.tree_util.all_leaves([value])
    ):
        return [_identify(getattr(value, x.name)) for x in dataclasses.fields(value) if x.compare]
    children = jax.tree.leaves(value, is_leaf=lambda x: x is not value)
    return [type(value).__qualname__, [_identify(x) for x in children if x is not value]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Pass as `checkpoint=` to a run, which then saves in `folder` and resumes from it.

    A resumed run gives the result of an unbroken one. The two newest saves are kept. With several
    processes the first one writes, and all must see the folder.

    Attributes:
        every: Iterations between saves. A run also saves when it ends or is interrupted.
    """

    folder: str | os.PathLike[str]
    every: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise ValueError(f"Checkpoint.every must be a positive int, not {self.every!r}.")

    def _saves(self) -> list[Path]:
        return sorted(Path(self.folder).glob("iteration-" + "[0-9]" * 9))

    def resume(self, identity: Any, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The newest state and its history, or None if there is none."""
        if not self._saves():
            return None
        newest = self._saves()[-1]
        saved = load(newest)
        leaves, structure = jax.tree.flatten(like)
        same = isinstance(saved, dict) and saved.get("run") == hashed(_identify(identity))
        if not same or list(map(np.shape, leaves)) != list(map(np.shape, saved["leaves"])):
            raise CheckpointError(
                f"{newest} is from a run with another key, game or settings; use a new folder."
            )
        return jax.tree.unflatten(structure, saved["leaves"]), saved["history"]

    def write(self, iteration: int, identity: Any, state: Any, history: dict[str, Any]) -> None:
        path = Path(self.folder) / f"iteration-{iteration:09d}"
        if jax.process_index() or path.exists():
            return
        run = hashed(_identify(identity))
        save(path, {"run": run, "leaves": jax.tree.leaves(state), "history": history})
        for old in [*self._saves()[:-2], *Path(self.folder).glob(".iteration-*.draft")]:
            shutil.rmtree(old)
