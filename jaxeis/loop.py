"""Run a loop's pure `step`: one `scan` when traced, else with progress, saving and Ctrl-C."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .core import INTERRUPTED
from .progress import progress
from .seeds import nth_key
from .struct import is_concrete

_BASE = 2**30


def add_count(count: Any, more: int) -> Array:
    """A count of transitions, as two int32 digits, plus a Python int. It stays exact."""
    low = count[1] + more % _BASE
    return jnp.stack([count[0] + more // _BASE + low // _BASE, low % _BASE]).astype(jnp.int32)


def read_count(count: Array, more: Any = 0) -> Any:
    """The count plus `more`: exact in float64 where the numbers can be seen."""
    xp: Any = np if is_concrete((count, more)) else jnp
    high, low = xp.asarray(count, float)
    return high * _BASE + low + xp.asarray(more, float)


class Run(NamedTuple):
    state: Any
    history: dict[str, Any]
    interrupted: bool = False

    @property
    def message(self) -> str:
        done = len(next(iter(self.history.values())))
        return INTERRUPTED if self.interrupted else f"ran {done} iterations"


class _Unsaved:
    def read(self) -> None:
        return None

    def write(self, iteration: int, content: Any) -> None:
        pass


def saves_of(checkpoint: Any, identity: Any, *parts: Any) -> Any:
    """What reads and writes a run's checkpoint, if it has one."""
    return _Unsaved() if checkpoint is None else checkpoint.of(identity, *parts)


def drive(
    step: Callable[[Array, Any], tuple[Any, dict[str, Array]]],
    key: Array,
    state: Any,
    iterations: int,
    checkpoint: Any = None,
    identity: Any = None,
    finished: Callable[[Any], bool] = lambda _: False,
) -> Run:
    """Apply `step(key, state)` up to `iterations` times.

    A checkpoint is resumed only if it was saved with the same `identity`, a pytree.
    """
    if not isinstance(iterations, int | np.integer) or iterations < 1:
        raise ValueError(f"iterations must be a positive int, not {iterations!r}.")
    if not is_concrete((key, state, identity)):
        if checkpoint is not None:
            raise ValueError("A run under jit, vmap or grad cannot write checkpoints.")
        steps = jnp.arange(iterations)
        return Run(*jax.lax.scan(lambda s, i: step(nth_key(key, i), s), state, steps))
    rows: list[dict[str, Any]] = []
    saves = saves_of(checkpoint, (key, identity))
    if saved := saves.read():
        leaves, structure = jax.tree.flatten(state)
        if len(leaves) != len(saved.get("leaves", ())):
            raise saves.refusal()
        state, history = jax.tree.unflatten(structure, saved["leaves"]), saved["history"]
        rows = [dict(zip(history, row, strict=True)) for row in zip(*history.values(), strict=True)]
        if len(rows) > iterations:
            raise ValueError(f"The checkpoint is at iteration {len(rows)}, past {iterations}.")
    done, interrupted = len(rows), False

    def history_so_far() -> dict[str, Any]:
        last = rows[done - 1]  # a resumed run's rows may lack the figures of later releases
        return {
            name: np.array([row.get(name, x) for row in rows[:done]]) for name, x in last.items()
        }

    def save() -> None:
        saves.write(done, {"leaves": jax.tree.leaves(state), "history": history_so_far()})

    with progress(iterations, "iterations") as bar:
        bar.update(done)
        try:
            while done < iterations and not finished(state):
                after, info = step(nth_key(key, done), state)
                rows.append(jax.device_get(info))
                state, done = after, done + 1  # together, so that Ctrl-C cannot part them
                bar.update()
                if checkpoint is not None and done % checkpoint.every == 0:
                    save()
        except KeyboardInterrupt:
            if not done:
                raise
            interrupted = True
    save()
    return Run(state, history_so_far(), interrupted)
