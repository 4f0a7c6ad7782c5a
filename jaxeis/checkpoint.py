"""Save a run as it goes, and resume it."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from .programs import on_host
from .storage import VERSION, CheckpointError, hashed, is_array, is_plain, load, save, within
from .struct import Struct, fields_of


def _identify(value: Any) -> Any:
    """A JSON description of a run's key, settings and game."""
    if isinstance(value, Struct):
        fields = fields_of(value)
        # A setting that is newer than format 1 counts only where it is used, so old runs resume.
        for field in vars(type(value))["__dataclass_fields__"].values():
            if "since" in field.metadata and fields[field.name] == field.default:
                del fields[field.name]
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

    def of(self, identity: Any, *parts: Any) -> "Saves":
        """The saves of the run with this key, game and settings. `parts` are as for `load`."""
        games = [x for x in within(identity) if "_code" in getattr(x, "__dict__", ())]
        code = [jax.__version__, VERSION, games[0]._code.portable if games else ""]
        return Saves(Path(self.folder), hashed(_identify(identity)), code, parts)


@dataclasses.dataclass(frozen=True)
class Saves:
    """One run's saves. `code` holds JAX's version, ours, and a digest of the game's code."""

    folder: Path
    run: str
    code: list[str]
    parts: tuple[Any, ...]

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("iteration-" + "[0-9]" * 9))

    def refusal(self) -> CheckpointError:
        newest = self._paths()[-1]
        return CheckpointError(
            f"{newest} is from a run with another key, game or settings; use a new folder."
        )

    def read(self) -> dict[str, Any] | None:
        """What was written last, or None."""
        if not self._paths():
            return None
        saved = load(self._paths()[-1], *self.parts)
        if not isinstance(saved, dict) or saved.get("run") != self.run:
            raise self.refusal()
        # Other versions trace the same code to other operations.
        *versions, digest = saved.get("code", self.code)
        if versions == self.code[:2] and digest != self.code[2]:
            raise self.refusal()
        return saved

    def write(self, iteration: int, content: dict[str, Any]) -> None:
        path = self.folder / f"iteration-{iteration:09d}"
        if jax.process_index() or path.exists():
            return
        save(path, content | {"run": self.run, "code": self.code})
        for old in [*self._paths()[:-2], *self.folder.glob(".iteration-*.draft")]:
            shutil.rmtree(old)
