"""`solve` on a grid: EIS in stages, each with finer cells and more draws than the last.

A stage simulates its nodes once and iterates on those draws to their fixed point, so iterations
cost no further transitions. The error is estimated from how far the stages still disagree.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch
from .core import Game, Solution
from .discretize import Discretization, cost, exact_outcomes, place, simulate
from .functions import Lookahead, Policy
from .iterate import solve_table
from .loop import progress
from .noise import Key, Uniform
from .region import Region, follow
from .seeds import nth_key, split
from .table import MalformedGame

MAX_ENTRIES, MAX_NODES, MAX_STAGES, PROBES = 6e7, 4e6, 16, 512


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
        stratified = not isinstance(game.noise, Key | Uniform) or getattr(
            game.noise, "shape", 1
        ) in ((), (1,))
        return _Schedule(cells, finer, 3, finer**2) if stratified else _Schedule(cells, finer, 4, 2)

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


def fits(region: Region) -> bool:
    """Whether a grid can be refined far enough to be worth trying."""
    return (~region.whole).sum() <= 4 and region.nodes(12) <= MAX_NODES / 8


def refine(
    key: Array, game: Game, region: Region, tolerance: float, budget: float, spent: int
) -> Solution:
    schedule = _Schedule.of(game, region)
    samples = batch.take(region.states, region.sampled)
    last: _Stage | None = None
    changes: list[float] = []
    rows: list[dict[str, Any]] = []
    values = []
    message = "reached the finest grid; raise the tolerance"
    with progress(None, "stages") as bar:
        try:
            for stage in range(MAX_STAGES):
                (cells, width), keys = schedule.at(stage), split(nth_key(key, stage), 3)
                if last and _too_fine(region, last.finite, schedule, cells):
                    break
                if (
                    last
                    and stage <= 2
                    and region.open
                    and 1.5 * region.transitions + spent < budget
                ):
                    model = Lookahead(last.finite.value(last.values).model, 4)
                    region = follow(keys[0], game, region, model)
                finite = place(game, region, cells)
                probes = batch.take(samples, slice(PROBES))
                needed = sum(cost(game, batch.size(x), width) for x in (finite.states, probes))
                if region.transitions + spent + needed > budget:
                    message = "reached the budget; raise it, or the tolerance"
                    break
                spent += needed
                new = _solve_stage(keys[1], finite, width, last, samples, tolerance)
                if last:
                    changes.append(float(abs(new.at_samples - last.at_samples).max()))
                # Fresh states catch what every lattice so far has stepped over.
                residual = new.finite.residual(keys[2], new.values, probes, width)
                error = np.maximum(schedule.error(changes), abs(residual).max() / 2) + new.error
                last = new._replace(error=float(error))
                total = region.transitions + spent
                values.append(last.finite.value(last.values))
                rows.append({"error": error, "transitions": total, "cells": cells, "width": width})
                bar.set_postfix(error=f"{error:.2g}", transitions=f"{total:.2g}", refresh=False)
                bar.update()
                if np.isinf(new.error) or np.isnan(error):
                    message = "does not converge: the value is not finite"
                    break
                if error <= tolerance and len(changes) > 1:
                    message = "reached the tolerance"
                    break
        except MalformedGame as problem:
            if last is None:
                raise
            last, message = last._replace(values=last.values * np.nan, error=np.nan), str(problem)
        except KeyboardInterrupt:
            if last is None:
                raise
            message = "interrupted"
    if last is None:
        raise ValueError(
            f"The budget is too small: the first stage needs {region.transitions + needed:,}."
        )
    value = last.finite.value(last.values)
    policy = Policy(game, Lookahead(value.model, 256))
    history = (
        {name: np.array([row[name] for row in rows], float) for name in rows[0]} if rows else {}
    )
    history["value"] = tuple(values)  # type: ignore[assignment]
    total = region.transitions + spent
    return Solution(value, policy, last.error, last.error <= tolerance, total, history, message)


def _too_fine(region: Region, last: Discretization, schedule: _Schedule, cells: int) -> bool:
    growth = region.nodes(cells) / len(last.alias)
    entries = last.table.transitions.nnz * growth * min(schedule.wider, growth)
    return region.nodes(cells) > MAX_NODES or entries > MAX_ENTRIES


def _solve_stage(
    key: Array, finite: Discretization, width: int, last: _Stage | None, samples: Any, goal: float
) -> _Stage:
    finite = simulate(key, finite, width)
    start = np.append(last.finite.read(last.values, finite.states), 0) if last else None
    solved = solve_table(finite.table, float(finite.original.discount), goal / 50, 2000, start)
    rounding = 4 * jnp.finfo(jax.dtypes.canonicalize_dtype(float)).eps * abs(solved.values).max()
    return _Stage(
        finite, solved.values, finite.read(solved.values, samples), solved.error + rounding
    )
