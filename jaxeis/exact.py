"""Exact solutions of finite games."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch, rules
from .core import INTERRUPTED, Game, Solution, State
from .freeze import freeze
from .functions import NEVER, Policy, Value
from .iterate import solve_table
from .reach import Reached, enumerate_states, find
from .relevance import idle_leaves
from .rounding import input_error
from .struct import Struct, is_concrete
from .tabular import TabularGame

MAX_STATES = 2_000_000


class Lookup(Struct):
    """Values [S] with actions [S] or probabilities [S, A]. Any other state gets NaN.

    `prints` holds the states' fingerprints, or is None where states are indices. The fingerprints
    leave out the state's leaves `idle`.
    """

    prints: Any
    values: Any
    policy: Any
    idle: tuple[int, ...] = ()

    def __call__(self, game: Game, state: State) -> tuple[Array, Array]:
        if self.prints is None:
            row, known = state, (state >= 0) & (state < len(self.values))
        else:
            row, known = find(self.prints, state, self.idle)
        known &= ~jnp.isnan(self.values[row])
        chances = self.policy[row]
        if chances.ndim == 0:
            chances = (jnp.arange(game.num_actions) == chances).astype(float)
        logits = jnp.where(chances > 0, jnp.log(chances), NEVER)
        return jnp.where(known, self.values[row], jnp.nan)[None], jnp.where(known, logits, jnp.nan)


def value_iteration(
    game: Game,
    tolerance: float | None = None,
    *,
    policy: Any = None,
    starts: State = None,
    max_states: int | None = None,
    max_iterations: int = 10_000,
) -> Solution:
    """The exact solution of a finite game, or the exact value of a fixed policy.

    It runs on the host in float64, so not under `jit`. `error` is a true bound, rounding
    included. A game with no finite value gives an infinite error and `converged=False`. Ctrl-C
    returns the work so far.

    Args:
        game: A `TabularGame`, or a game with deterministic or `Choice` noise.
        tolerance: Stop at this error. Default: at the precision of the result's dtype.
        policy: Evaluate this instead: a `Solution`, a function from one state to probabilities,
            or for a `TabularGame`, actions [S] or probabilities [S, A].
        starts: Enumerate from these states. Default: those that the game samples.
        max_states: Refuse a game with more states. Default: 2 million, or fewer large ones.
        max_iterations: Improvements of the policy.
    """
    game = freeze(game)
    try:
        reached = finite_form(game, starts, max_states, policy)
        chances = None if policy is None else policy_table(game, reached, policy)
    except KeyboardInterrupt:
        return empty_solution(game)
    return solve_reached(game, reached, tolerance, max_iterations, chances)


def empty_solution(game: Game, transitions: int = 0) -> Solution:
    """The result of Ctrl-C before any value is known: NaN at every live state."""
    unknown = np.full(1, np.nan, jnp.result_type(float))
    model = Lookup(np.zeros((1, 2), np.uint32), unknown, np.zeros(1, np.int32))
    value, policy, history = Value(game, model), Policy(game, model), {"residual": np.zeros(0)}
    return Solution(value, policy, np.inf, False, transitions, history, INTERRUPTED)


def finite_form(
    game: Game, starts: State = None, max_states: int | None = None, policy: Any = None
) -> Reached:
    """A finite game's table and states.

    States that differ only in idle leaves are one. Give any `policy` that is to be evaluated: the
    leaves that it reads are not idle.
    """
    if not is_concrete(game):
        raise TypeError("Exact solutions run on the host, so not under jit, vmap or grad; use EIS.")
    if isinstance(game, TabularGame):
        return Reached(game.table(), np.arange(game.num_states, dtype=np.int32), None, 0)
    limit = max_states or min(MAX_STATES, 2**26 // rules.state_size(game))
    policy = policy.policy if isinstance(policy, Solution) else policy
    reader = policy.one if isinstance(policy, Policy) else policy if callable(policy) else None
    return enumerate_states(game, int(limit), starts, idle_leaves(game, reader))


def policy_table(game: Game, reached: Reached, policy: Any) -> np.ndarray:
    """Probabilities [A, S], checked."""
    table = reached.table
    policy = policy.policy if isinstance(policy, Solution) else policy
    if isinstance(policy, Policy):
        policy = policy(reached.states)
    elif callable(policy):
        policy = batch.map_states(policy, jax.device_put(reached.states), table.terminal.shape)
    elif reached.prints is not None:
        raise TypeError("Only a TabularGame's policy can be an array; pass a function of a state.")
    policy = np.asarray(policy)
    if policy.shape == table.terminal.shape and policy.dtype.kind in "iu":
        policy = policy[:, None] == np.arange(game.num_actions)
    if policy.shape != table.legal.T.shape:
        raise ValueError(f"The policy has shape {policy.shape}, not {table.legal.T.shape}.")
    chances = np.where(table.terminal, 1 / game.num_actions, policy.T.astype(float))
    proper = (chances >= 0).all(0) & (abs(chances.sum(0) - 1) < 1e-4)
    for index in np.flatnonzero(~proper | (chances * ~table.legal > 0).any(0))[:1]:
        raise ValueError(
            f"In state {batch.take(reached.states, index)}, the policy {chances[:, index]} is "
            "not a distribution over the legal actions."
            + " An action that risks a dead end is not legal."
            * (table.doomed is not None)
        )
    return chances / chances.sum(0)


def solve_reached(
    game: Game,
    reached: Reached,
    tolerance: float | None = None,
    iterations: int = 10_000,
    chances: np.ndarray | None = None,
    fixed: Any = True,
    start: np.ndarray | None = None,
) -> Solution:
    """Solve an enumerated game, in which the states `fixed` follow `chances` [A, S] if given.

    It iterates from the values `start` [S], in the order of `reached.states`; NaN counts as 0.
    """
    if not (tolerance is None or tolerance > 0) or iterations < 1:
        raise ValueError("tolerance and max_iterations must be positive.")
    table = reached.table if chances is None else reached.table.following(chances, fixed)
    dtype, largest = jnp.result_type(float), float(abs(table.rewards).max())
    unit = float(np.finfo(dtype).eps) / 2
    goal = unit * largest / 8 if tolerance is None else 0.75 * tolerance
    discount = float(game.discount)
    solved = solve_table(table, discount, goal, iterations, start)
    size, error = float(abs(solved.values).max()), solved.error
    if np.isfinite(error):
        # The result, the table and the discount were each rounded.
        precision = float(np.finfo(np.asarray(game.discount).dtype).eps) / 2
        try:
            error += input_error(table, discount, precision, solved, enough=unit * size)
        except KeyboardInterrupt:
            solved = solved._replace(interrupted=True)
            error += input_error(table, discount, precision, solved, enough=np.inf)
        error += unit * size
    if tolerance is None:
        converged = solved.error <= max(goal, 1e-10 * (size + largest) * solved.horizon) < np.inf
    else:
        converged = error <= tolerance
    if solved.interrupted:
        converged, message = False, INTERRUPTED
    elif converged:
        message = "solved exactly"
    elif len(solved.residuals) >= iterations:
        message = "reached max_iterations"
    elif np.isinf(error):
        message = "does not converge: play can go on for ever with rewards; use a discount below 1"
    else:
        message = f"the tolerance is below the rounding of {dtype} values"
    values = solved.values.astype(dtype)
    if table.doomed is not None:
        values[table.doomed] = np.nan
    policy = solved.actions.astype(np.int32) if chances is None else chances.T.astype(dtype)
    model = Lookup(reached.prints, values, policy, reached.idle)
    history = {"residual": np.array(solved.residuals)}
    return Solution(
        Value(game, model),
        Policy(game, model),
        error,
        converged,
        reached.transitions,
        history,
        message,
    )
