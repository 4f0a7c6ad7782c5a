"""One call that chooses the method, and its budgets, from the game."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch, refine, rules
from .check import CALLS, check_game, traits
from .core import Game, Solution
from .discretize import exact_outcomes
from .exact import finite_form, solve_reached
from .learn import learn
from .reach import TooLarge
from .region import survey
from .regress import MAX_DIMENSIONS
from .seeds import as_key, split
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
        return _exactly(game, finite_form(game), tolerance)
    check_game(game, key)
    spent = CALLS
    if _may_be_finite(key, game):
        fan = game.num_actions * exact_outcomes(game)
        limit = int(max(1, min(1.5e6, 2**25 / rules.state_size(game), budget / 4 / fan)))
        with contextlib.suppress(TooLarge):
            solution = _exactly(game, finite_form(game, max_states=limit), tolerance)
            return solution.replace(transitions=solution.transitions + spent)
        spent += limit * fan
    (first, second), seen, spent = split(key, 2), traits(key, game), spent + CALLS
    narrow = rules.num_features(game) <= MAX_DIMENSIONS and seen.continuous <= refine.MAX_CONTINUOUS
    if narrow and not game.mover_view:
        region = survey(first, game)
        if refine.fits(region):
            return refine.refine(second, game, region, tolerance, budget, spent)
        spent += region.transitions
    return learn(second, game, seen.random, tolerance, budget, spent, checkpoint)


def _exactly(game: Game, reached: Any, tolerance: float) -> Solution:
    solution = solve_reached(game, reached)
    history = {"error": np.array([solution.error]), "transitions": np.array([solution.transitions])}
    if solution.converged and solution.error > tolerance:
        solution = solution.replace(message="solved exactly, but rounding exceeds the tolerance")
    return solution.replace(converged=bool(solution.error <= tolerance), history=history)


def _may_be_finite(key: Array, game: Game) -> bool:
    """Few outcomes, and states that are integers or that repeat."""
    if not exact_outcomes(game):
        return False
    leaves = jax.tree.leaves(batch.sample_on_host(key, game, 4096))
    floats = [x.reshape(4096, -1) for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
    return not floats or len(np.unique(np.concatenate(floats, 1), axis=0)) < 3000
