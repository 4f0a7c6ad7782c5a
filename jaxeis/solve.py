"""One call that chooses the method, and its budgets, from the game."""

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from . import rules
from .audit import Effort, full_draws
from .check import CALLS, check_play, check_traces, is_random, may_be_finite
from .core import INTERRUPTED, Game, Solution
from .exact import empty_solution, finite_form, solve_reached
from .freeze import freeze
from .interpolate import blank_policy
from .learn import learn
from .loop import saves_of
from .quadrature import exact_outcomes
from .reach import TooLarge
from .refine import refine
from .reveal import explore
from .seeds import Seed, as_key, split
from .stages import fits
from .struct import is_concrete
from .tabular import TabularGame


def solve(
    key: Array, game: Game, tolerance: float = 0.01, *, budget: float = 1e8, checkpoint: Any = None
) -> Solution:
    """The game's optimal value and policy, with an honest error.

    A finite game that is small enough is solved exactly, one with up to four continuous features
    on ever finer grids, and any other with a network. It adapts as it goes, so it does not run
    under `jit`; `EIS` does. Ctrl-C returns the work so far.

    Args:
        tolerance: Stop when the value's sup-norm error is at most this.
        budget: Otherwise stop within this many simulator calls. `message` says which happened.
        checkpoint: A `Checkpoint`, to save to and resume from.
    """
    key = as_key(key)
    if not is_concrete((key, game, tolerance)):
        raise TypeError("solve adapts as it goes, so not under jit, vmap or grad; use EIS.run.")
    if not (tolerance > 0 and budget > 0):
        raise ValueError(f"tolerance and budget must be positive, not {tolerance} and {budget}.")
    if not isinstance(game, TabularGame):
        check_traces(game)
        game = freeze(game)
    identity = game, tolerance, float(budget)
    saves = saves_of(checkpoint, checkpoint and (_network_keys(key)[1], identity), game)
    if isinstance(game, TabularGame):
        return _exactly(game, None, tolerance, saves, 0)
    finite, spent = may_be_finite(key, game), CALLS
    if finite:
        check_play(game, key, dead_ends=True)
        fan = game.num_actions * (exact_outcomes(game) or 0)
        limit = int(max(1, min(1.5e6, 2**25 / rules.state_size(game), budget / 4 / fan)))
        with contextlib.suppress(TooLarge):
            return _exactly(game, limit, tolerance, saves, spent)
        spent += limit * fan
    seed = Seed.of(key, np)
    seen, region, calls = explore(seed, game, Effort.of(game, full_draws(budget)), blank_policy)
    if not region or region.faulty:  # the survey's walks check the same, but cannot name a fault
        check_play(game, key, dead_ends=False)
    if region and fits(region):
        region = region._replace(transitions=spent + calls)
        return refine(seed.child(2), seen, region, tolerance, budget, saves)
    random, spent = is_random(key, game), spent + calls + CALLS
    return learn(_network_keys(key), seen, random, tolerance, budget, spent, checkpoint, identity)


def _network_keys(key: Array) -> list[Array]:
    """For a network's first weights, and for its rounds. The second names the run's saves."""
    return split(split(key, 2)[1], 2)


def _exactly(game: Game, limit: int | None, tolerance: float, saves: Any, spent: int) -> Solution:
    saved = saves.read() or {"attempt": 0, "solution": None}
    if "attempt" not in saved:
        raise TooLarge("The run that is resumed found the game too large.")
    before = saved["solution"]
    if before and before.message != INTERRUPTED:
        return before
    try:
        reached = finite_form(game, max_states=limit)
    except KeyboardInterrupt:
        return before or empty_solution(game, spent)
    solution = solve_reached(
        game, reached, start=before and np.asarray(before.value.model.values, float)
    )
    if solution.converged and solution.error > tolerance:
        advice = "" if jnp.result_type(float) == np.float64 else "; enable jax_enable_x64"
        solution = solution.replace(
            message=f"solved exactly, but rounding exceeds the tolerance{advice}"
        )
    error, spent = solution.error, spent + int(solution.transitions)
    converged = bool(error <= tolerance) and solution.message != INTERRUPTED
    history = {"error": np.array([error]), "transitions": np.array([spent])}
    solution = solution.replace(converged=converged, transitions=spent, history=history)
    saves.write(saved["attempt"] + 1, {"attempt": saved["attempt"] + 1, "solution": solution})
    return solution
