"""One call that chooses the method, and its budgets, from the game."""

import contextlib
from typing import Any

import numpy as np
from jax import Array

from . import refine, rules
from .audit import Effort, full_draws
from .check import CALLS, check_play, check_traces, is_random, may_be_finite
from .core import Game, Solution
from .exact import finite_form, solve_reached
from .freeze import freeze
from .learn import learn
from .loop import saves_of
from .quadrature import exact_outcomes
from .reach import TooLarge
from .region import survey
from .regress import MAX_DIMENSIONS
from .reveal import may_hide, with_hidden, without_idle
from .seeds import Seed, as_key, split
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
        checkpoint: A `Checkpoint`, from which a network's training resumes.
    """
    key = as_key(key)
    if not is_concrete((key, game, tolerance)):
        raise TypeError("solve adapts as it goes, so not under jit, vmap or grad; use EIS.run.")
    if not (tolerance > 0 and budget > 0):
        raise ValueError(f"tolerance and budget must be positive, not {tolerance} and {budget}.")
    if isinstance(game, TabularGame):
        return _exactly(game, None, tolerance, saves_of(checkpoint, (key, game, tolerance), game))
    check_traces(game)
    game, seed = freeze(game), Seed.of(key, np)
    saves = saves_of(checkpoint, (key, game, tolerance, float(budget)), game)
    finite, spent = may_be_finite(key, game), CALLS
    check_play(game, key, dead_ends=finite)
    if finite:
        fan = game.num_actions * exact_outcomes(game)
        limit = int(max(1, min(1.5e6, 2**25 / rules.state_size(game), budget / 4 / fan)))
        with contextlib.suppress(TooLarge):
            solution = _exactly(game, limit, tolerance, saves)
            return solution.replace(transitions=solution.transitions + spent)
        spent += limit * fan
    effort, seen = Effort.of(game, full_draws(budget)), without_idle(game)
    if _may_fit_a_grid(seen):
        region = survey(seed.child(0), seen, effort, refine.blank_policy(seen))
        spent += region.transitions
        if may_hide(seen):
            revealed, calls = with_hidden(seed.child(1), seen, region.seen.states)
            spent += calls
            if revealed is not seen and _may_fit_a_grid(seen := revealed):
                region = survey(seed.child(0), seen, effort, refine.blank_policy(seen))
                spent += region.transitions
        if _may_fit_a_grid(seen) and refine.fits(region):
            return refine.refine(seed.child(2), seen, region, tolerance, budget, spent, saves)
    random = is_random(key, game)
    return learn(split(key, 2)[1], seen, random, tolerance, budget, spent + CALLS, checkpoint)


def _may_fit_a_grid(game: Game) -> bool:
    return rules.num_features(game) <= MAX_DIMENSIONS and not game.mover_view


def _exactly(game: Game, limit: int | None, tolerance: float, saves: Any) -> Solution:
    solution = solve_reached(game, finite_form(game, max_states=limit))
    history = {"error": np.array([solution.error]), "transitions": np.array([solution.transitions])}
    if solution.converged and solution.error > tolerance:
        solution = solution.replace(message="solved exactly, but rounding exceeds the tolerance")
    return solution.replace(converged=bool(solution.error <= tolerance), history=history)
