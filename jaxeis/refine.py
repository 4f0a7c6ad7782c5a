"""`solve` on a grid: EIS in stages, each with finer cells and more draws than the last.

A stage simulates its nodes once and iterates on those draws to their fixed point, so iterations
cost no further transitions. The error is estimated from how far the stages still disagree.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch
from .core import INTERRUPTED, OUT_OF_BUDGET, REACHED, Game, Solution
from .discretize import Discretization, cost, exact_outcomes, place, simulate
from .functions import Lookahead, Policy
from .iterate import solve_table
from .noise import Choice, Key
from .progress import progress
from .region import Region, follow
from .seeds import nth_key, split
from .table import MalformedGame

MAX_CONTINUOUS, MAX_ENTRIES, MAX_NODES, MAX_STAGES, PROBES = 4, 6e7, 4e6, 16, 512
FINEST = "reached the finest grid"


class _Schedule(NamedTuple):
    """The first stage's cells, and the factors from each stage to the next."""

    cells: int
    finer: float
    wider: int
    gain: float  # by which the error is expected to fall, at best

    @staticmethod
    def of(game: Game, region: Region) -> "_Schedule":
        cells, finer = (8, 2.0) if (~region.whole).sum() <= 2 else (4, 1.5)
        if exact_outcomes(game):
            return _Schedule(cells, finer, 1, finer**2)
        if isinstance(game.noise, Choice) or getattr(game.noise, "shape", None) in ((), (1,)):
            return _Schedule(cells, finer, 3, finer**2)  # fully stratified
        return _Schedule(cells, finer, 4, 2)

    def at(self, stage: int) -> tuple[int, int]:
        return round(self.cells * self.finer**stage), 8 * self.wider**stage

    def error(self, changes: list[float]) -> float:
        """From the sup-norm changes between stages, the error of the last.

        If the error falls at least in proportion to the cells' size, the last change bounds it.
        Two noisy stages can agree by chance, so the change before counts too.
        """
        if not changes:
            return math.inf
        before = changes[-2] / self.gain if len(changes) > 1 else 2 * changes[-1]
        return max(changes[-1], before) * max(1 / (self.finer - 1), 1.5 if self.gain == 2 else 1)


class _Stage(NamedTuple):
    finite: Discretization
    values: np.ndarray
    at_samples: np.ndarray
    error: float
    sound: bool  # whether the value is finite
    transitions: int  # so far


class _OverBudget(ValueError):
    pass


def fits(region: Region) -> bool:
    """Whether a grid can be refined far enough to be worth trying."""
    return (~region.whole).sum() <= MAX_CONTINUOUS and region.nodes(12) <= MAX_NODES / 8


def refine(
    key: Array, game: Game, region: Region, tolerance: float, budget: float, spent: int
) -> Solution:
    rows: list[tuple[Any, ...]] = []
    message, failed = FINEST, False
    with progress(None, "stages") as bar:
        try:
            for stage in _stages(key, game, region, tolerance, budget, spent):
                rows.append((stage.error, stage.transitions, stage.finite.value(stage.values)))
                bar.set_postfix(error=f"{stage.error:.2g}", refresh=False)
                bar.update()
                if not stage.sound:
                    message = "does not converge: the value is not finite"
                if not stage.sound or (stage.error <= tolerance and len(rows) > 2):
                    break
        except (_OverBudget, MalformedGame, KeyboardInterrupt) as stop:
            if not rows:
                raise
            failed = isinstance(stop, MalformedGame)
            message = str(stop) if failed else OUT_OF_BUDGET
            message = INTERRUPTED if isinstance(stop, KeyboardInterrupt) else message
    errors, costs, values = zip(*rows, strict=True)
    error, value = math.nan if failed else errors[-1], values[-1]
    history = {"error": np.array(errors), "transitions": np.array(costs, float), "value": values}
    policy = Policy(game, Lookahead(value.model, 256))
    if error <= tolerance:
        message = REACHED
    elif message in (FINEST, OUT_OF_BUDGET):
        message += f"; {_advice(game, errors)}"
    return Solution(value, policy, error, error <= tolerance, costs[-1], history, message)


def _advice(game: Game, errors: tuple[float, ...]) -> str:
    if len(errors) > 3 and errors[-1] > errors[-3] / 1.5:
        return "the error is not falling, as where the value jumps, but the policy may be good"
    if isinstance(game.noise, Key):
        return "noise declared as Choice, Uniform or Normal converges far faster than a Key"
    return "raise the budget or the tolerance"


def _stages(
    key: Array, game: Game, region: Region, tolerance: float, budget: float, spent: int
) -> Iterator[_Stage]:
    schedule, samples = _Schedule.of(game, region), batch.take(region.states, region.sampled)
    last: _Stage | None = None
    changes: list[float] = []
    for index in range(MAX_STAGES):
        (cells, width), keys = schedule.at(index), split(nth_key(key, index), 3)
        if last and _too_fine(region, last.finite, schedule, cells):
            return
        # Following good play costs about a quarter of the first survey.
        if last and index <= 2 and region.open and 1.5 * region.transitions + spent < budget:
            surface = last.finite.value(last.values).model
            spare = -len(surface.values) % 2**20  # so that every stage's policy compiles as one
            surface = surface.replace(values=np.pad(surface.values, ((0, spare), (0, 0))))
            region = follow(keys[0], game, region, Lookahead(surface, 4))
        finite = place(game, region, cells)
        probes = batch.take(samples, slice(min(PROBES, max(64, 2**17 // width))))
        spent += sum(cost(game, batch.size(x), width) for x in (finite.states, probes))
        if (total := region.transitions + spent) > budget:
            raise _OverBudget(f"The budget is too small: a grid needs {total:,}.")

        finite = simulate(keys[1], finite, width)
        start = np.append(last.finite.read(last.values, finite.states), 0) if last else None
        goal = max([tolerance, *changes[-1:]]) / 100  # far below what this stage can reach
        solved = solve_table(finite.table, float(game.discount), goal, 2000, start)
        at_samples = finite.read(solved.values, samples)
        if last:
            changes.append(float(abs(at_samples - last.at_samples).max()))
        # Fresh states catch what every lattice so far has stepped over.
        residual = abs(finite.residual(keys[2], solved.values, probes, width)).max()
        rounding = 4 * jnp.finfo(jnp.result_type(float)).eps * abs(solved.values).max()
        error = float(np.maximum(schedule.error(changes), residual / 2) + solved.error + rounding)
        sound = bool(np.isfinite(solved.error + residual))
        last = _Stage(finite, solved.values, at_samples, error, sound, total)
        yield last


def _too_fine(region: Region, last: Discretization, schedule: _Schedule, cells: int) -> bool:
    growth = region.nodes(cells) / len(last.alias)
    entries = last.table.transitions.nnz * growth * min(schedule.wider, growth)
    return region.nodes(cells) > MAX_NODES or entries > MAX_ENTRIES
