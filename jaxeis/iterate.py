"""Solve a `Table` in float64, with a bound on the error.

The method is modified policy iteration. With T the Bellman operator and d = TV - V, the optimal
value lies between TV + γ/(1-γ) min d and TV + γ/(1-γ) max d (MacQueen's bounds), whatever V is.
So the acceleration cannot spoil the answer.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .backup import best_value, one_step, preference
from .table import Table

EPS = float(np.finfo(float).eps)
SWEEPS = 24  # at most, between improvements of a policy that is still changing


class Solved(NamedTuple):
    """Values and actions [S]; the solver's error bound; and the effective horizon."""

    values: np.ndarray
    actions: np.ndarray
    error: float
    horizon: float
    residuals: list[float]


def solve_table(
    table: Table, discount: float, tolerance: float, iterations: int, start: Any = None
) -> Solved:
    """Iterate until the bound is within `tolerance`, or down to rounding."""
    values = np.zeros(len(table.terminal)) if start is None else start
    if discount < 1:
        return _discounted(table, discount, tolerance, iterations, values)
    # A discount just below 1 makes every policy's value finite, and prefers a sure gain now to
    # the same gain after endless free moves. Its policy then starts the undiscounted iteration.
    nearly = _discounted(table, 1 - 1e-7, 0.0, iterations, values)
    return _undiscounted(table, nearly, iterations)


def _q(table: Table, discount: float, values: np.ndarray) -> np.ndarray:
    return one_step(table.rewards, discount, (table.transitions @ values).reshape(-1, len(values)))


def _rounding(table: Table, values: np.ndarray) -> float:
    """How far float64 can move one backup."""
    return 32 * EPS * float(abs(values).max() + abs(table.rewards).max())


def _improve(
    table: Table, q: np.ndarray, actions: Any, slack: float, careful: bool
) -> tuple[np.ndarray, bool]:
    """Switch the actions that lose more than `slack`; also whether any did.

    Both players switching at once can cycle. When `careful`, the maximizer waits until the
    minimizer is content, which cannot (Hoffman and Karp).
    """
    scores = preference(q, table.legal, table.maximizer)
    if actions is None:
        return scores.argmax(0), True
    worse = np.take_along_axis(scores, actions[None], 0)[0] < scores.max(0) - slack
    if careful and (worse & ~table.maximizer).any():
        worse &= ~table.maximizer
    actions = actions.copy()
    actions[worse] = scores[:, worse].argmax(0)
    return actions, bool(worse.any())


def _rows(actions: np.ndarray) -> np.ndarray:
    return actions * len(actions) + np.arange(len(actions))


def _discounted(
    table: Table, discount: float, tolerance: float, iterations: int, values: np.ndarray
) -> Solved:
    reach, live = discount / (1 - discount), ~table.terminal
    two_players = not (table.maximizer[live].all() or not table.maximizer[live].any())
    actions, residuals, record, stalled, careful = None, [], np.inf, 0, False
    unchanged = 0
    q = _q(table, discount, values) if values.any() else table.rewards
    for _ in range(iterations):
        backed = best_value(q, table.legal, table.maximizer)
        change, rounding = backed - values, _rounding(table, backed)
        low, high = float(change.min()), float(change.max())
        residuals.append(high - low)
        error = reach * (high - low) / 2 + rounding * (1 + reach)
        done = error <= tolerance or high - low <= 4 * rounding
        record, stalled = min(record, high - low), 0 if high - low < record else stalled + 1
        careful |= two_players and stalled > 20
        actions, switched = _improve(table, q, actions, rounding, careful and not done)
        unchanged = 0 if switched else unchanged + 1
        if done or unchanged > 4:  # the policy is final, and only rounding is left
            break
        rows = _rows(actions)
        chain, gain = table.transitions[rows], q.ravel()[rows] - values
        settled = careful or not switched
        goal = max(rounding, 0 if careful else tolerance / (1 + reach))
        goal = goal if settled else max(goal, (high - low) * min(0.03, (high - low) / residuals[0]))
        values = values + _accumulate(chain, gain, discount, goal, settled, bool(live.all()))
        q = _q(table, discount, values)
    assert actions is not None
    values = np.where(live, backed + reach * (low + high) / 2, 0)
    return Solved(values, actions, error, 1 + reach, residuals)


def _accumulate(
    chain: Any, gain: np.ndarray, discount: float, goal: float, insist: bool, stochastic: bool
) -> np.ndarray:
    """x = gain + discount * chain @ x, to a residual of `goal`; with `insist`, at any cost."""
    total, term, spread = gain.copy(), gain, np.inf
    for sweep in range(1, 100_000 if insist else SWEEPS):
        term = chain @ term
        term *= discount
        total += term
        low, high = term.min(), term.max()
        if high - low <= goal or (sweep % SWEEPS == 0 and high - low > 0.9 * spread):
            break
        spread = high - low if sweep % SWEEPS == 0 else spread
    if high - low > goal and insist:
        return _solve_linear(chain, gain, discount, goal, total)
    # What is left is nearly constant, and a constant's geometric series is known.
    return total + discount / (1 - discount) * (low + high) / 2 if stochastic else total


def _solve_linear(
    chain: Any, gain: np.ndarray, discount: float, goal: float, guess: np.ndarray
) -> np.ndarray:
    """For chains that mix slowly. Krylov suits tangled ones; those that defeat it factor well."""
    from scipy.sparse.linalg import bicgstab, splu

    system = sparse.eye_array(len(gain), format="csr") - discount * chain
    if len(gain) > 1000:
        with np.errstate(all="ignore"):
            x, _ = bicgstab(system, gain, guess, rtol=1e-10, atol=goal, maxiter=200)
        if abs(system @ x - gain).max() <= max(goal, 1e-6 * abs(gain).max()):
            return x
    return splu(system.tocsc()).solve(gain)


def _undiscounted(table: Table, nearly: Solved, iterations: int) -> Solved:
    """Policy iteration at discount 1. Play that never ends is worth 0 if it pays nothing."""
    values, actions, residuals = nearly.values, nearly.actions, nearly.residuals
    failed, polished = Solved(values, actions, np.inf, np.inf, residuals), 0
    for _ in range(iterations):
        rows = _rows(actions)
        chain, rewards = table.transitions[rows], table.rewards.ravel()[rows]
        endless = _recurrent(chain)
        if rewards[endless].any():
            return failed
        chain = sparse.diags_array(1.0 * ~endless) @ chain
        values = np.where(endless, 0, values)
        rounding, gain = _rounding(table, values), one_step(rewards, 1, chain @ values) - values
        values = values + _accumulate(chain, gain, 1, rounding / 4, True, False)
        q = _q(table, 1, values)
        residuals.append(float(abs(best_value(q, table.legal, table.maximizer) - values).max()))
        actions, switched = _improve(table, q, actions, 1e3 * rounding, True)
        polished = 0 if switched else polished + 1
        if polished and (residuals[-1] <= 1e3 * rounding or polished > 2):
            # No action is better, so the error is the residual summed over the moves left.
            moves = _accumulate(chain, 1.0 * ~endless, 1, 1e-2, True, False)
            horizon = 1 + 1.02 * float(moves.max())
            actions = _ending(table, q, actions, 1e3 * rounding)
            return Solved(values, actions, (residuals[-1] + rounding) * horizon, horizon, residuals)
    return failed


def _recurrent(chain: Any) -> np.ndarray:
    """The states [S] of a chain's closed classes, terminal states included."""
    from scipy.sparse.csgraph import connected_components

    count, labels = connected_components(chain, connection="strong")
    sources = np.repeat(labels, np.diff(chain.indptr))
    leaks = np.zeros(count, bool)
    leaks[sources[sources != labels[chain.indices]]] = True
    return ~leaks[labels]


def _ending(table: Table, q: np.ndarray, actions: np.ndarray, slack: float) -> np.ndarray:
    """Where the policy would never end, an equally good action that moves towards an ending."""
    from scipy.sparse.csgraph import dijkstra

    def distances(graph: Any) -> np.ndarray:
        ends = np.flatnonzero(table.terminal)
        return dijkstra(graph.T, indices=ends, unweighted=True, min_only=True)

    chain = table.transitions[_rows(actions)]
    if not table.terminal.any() or not (_recurrent(chain) & ~table.terminal).any():
        return actions
    scores, stuck = preference(q, table.legal, table.maximizer), np.isinf(distances(chain))
    tied = np.flatnonzero((scores >= scores.max(0) - slack) & stuck)
    edges = table.transitions[tied].tocoo()
    rows, size = tied[edges.row], len(actions)
    far = distances(chain + sparse.csr_array((edges.data, (rows % size, edges.col)), chain.shape))
    closer = rows[far[edges.col] < far[rows % size]]
    actions = actions.copy()
    actions[closer % size] = closer // size
    return actions
