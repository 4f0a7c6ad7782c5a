"""Solve a `Table` in float64, with a bound on the error.

The method is modified policy iteration. With T the Bellman operator and d = TV - V, the optimal
value lies between TV + γ/(1-γ) min d and TV + γ/(1-γ) max d (MacQueen's bounds), whatever V is.
So the acceleration cannot spoil the answer.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .backup import best_action, best_value, one_step, preference
from .progress import counted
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


def _each(function: Any, *arguments: Any) -> list[Any]:
    """`map`, on threads: NumPy and SciPy release the interpreter's lock."""
    first, *rest = zip(*arguments, strict=True)
    futures = [_threads(os.getpid()).submit(function, *each) for each in rest]
    return [function(*first), *(future.result() for future in futures)]


@functools.cache
def _threads(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


def _q(table: Table, discount: float, values: np.ndarray) -> np.ndarray:
    later = (table.transitions @ values).reshape(table.rewards.shape)
    return one_step(table.rewards, discount, later)


def _rounding(values: np.ndarray, largest_reward: float) -> float:
    """How far float64 can move one backup."""
    return 32 * EPS * (float(max(values.max(), -values.min())) + largest_reward)


class _Review(NamedTuple):
    """A policy against its own Q: TV, each action's return, and the actions after switching."""

    backed: np.ndarray
    current: np.ndarray
    actions: np.ndarray


def _review(table: Table, q: np.ndarray, actions: np.ndarray, slack: float) -> _Review:
    """Switch the actions that lose more than `slack`."""
    backed, current = best_value(q, table.legal, table.maximizer), q.ravel()[_rows(actions)]
    worse, actions = np.flatnonzero(abs(backed - current) > slack), actions.copy()
    actions[worse] = best_action(*(x.take(worse, -1) for x in (q, table.legal, table.maximizer)))
    return _Review(backed, current, actions)


def _wait(table: Table, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Both players switching at once can cycle. It cannot if the maximizer waits until the
    minimizer is content (Hoffman and Karp)."""
    return np.where(table.maximizer, old, new) if (old != new)[~table.maximizer].any() else new


def _rows(actions: np.ndarray) -> np.ndarray:
    return actions * len(actions) + np.arange(len(actions))


def _discounted(
    table: Table, discount: float, tolerance: float, iterations: int, values: np.ndarray
) -> Solved:
    reach, live, blocks = discount / (1 - discount), ~table.terminal, table.blocks
    two_players = (table.maximizer & live).any() and (~table.maximizer & live).any()
    cuts, largest = np.cumsum([len(x.terminal) for x in blocks])[:-1], abs(table.rewards).max()
    actions, residuals = np.concatenate(_each(lambda x: x.legal.argmax(0), blocks)), []
    record, stalled, unchanged, careful = np.inf, 0, 0, False

    def review(block: Table, actions: np.ndarray) -> _Review:
        return _review(
            block, block.rewards if blank else _q(block, discount, values), actions, slack
        )

    def chain(block: Table, actions: np.ndarray) -> Any:
        matrix = block.transitions[_rows(actions)]
        # The next backup corrects a rough evaluation, so that needs only single precision.
        matrix.data = np.multiply(matrix.data, discount, dtype=float if settled else np.float32)
        return matrix

    for _ in counted(iterations, "iterations"):
        blank, slack = not values.any(), _rounding(values, largest)
        reviews = _each(review, blocks, np.split(actions, cuts))
        backed, current, better = map(np.concatenate, zip(*reviews, strict=True))
        change, rounding = backed - values, _rounding(backed, largest)
        low, high = float(change.min()), float(change.max())
        residuals.append(span := high - low)
        error = reach * span / 2 + rounding * (1 + reach)
        record, stalled = min(record, span), 0 if span < record else stalled + 1
        unchanged = unchanged + 1 if (better == actions).all() else 0
        if error <= tolerance or span <= 4 * rounding or unchanged > 4:  # only rounding is left
            break
        careful |= two_players and stalled > 20
        actions = _wait(table, actions, better) if careful else better
        gain = np.where(actions == better, backed, current) - values if careful else change
        settled, goal = careful or unchanged > 0, 0 if careful else tolerance / (1 + reach)
        if not settled:  # little accuracy is needed while the policy still changes
            goal = max(goal, span * min(0.03, span / residuals[0]))
        chains, shift = _each(chain, blocks, np.split(actions, cuts)), reach * live.all()
        values = values + _accumulate(chains, gain, max(goal, rounding), settled, shift)
    values = np.where(live, backed + reach * (low + high) / 2, 0)
    return Solved(values, better, error, 1 + reach, residuals)


def _accumulate(
    chains: list[Any], gain: np.ndarray, goal: float, insist: bool, shift: float = 0
) -> np.ndarray:
    """x = gain + chain @ x, to a residual of `goal`; with `insist`, at any cost.

    `chains` are the chain's blocks of rows. `shift` sums a constant's geometric series, if known.
    """
    scale = max(gain.max(), -gain.min(), 1e-300)  # keeps single precision in range
    term, goal = (gain / scale).astype(chains[0].dtype), goal / scale
    total, spread, cuts = term.copy(), np.inf, np.cumsum([x.shape[0] for x in chains])[:-1]
    spare = np.empty_like(term)

    def advance(chain: Any, total: np.ndarray, out: np.ndarray) -> tuple[float, float]:
        out[:] = chain @ term
        total += out
        return out.min(), out.max()

    totals, outs = np.split(total, cuts), [np.split(x, cuts) for x in (term, spare)]
    for sweep in range(1, 100_000 if insist else SWEEPS):
        lows, highs = zip(*_each(advance, chains, totals, outs[sweep % 2]), strict=True)
        term, spare, low, high = spare, term, float(min(lows)), float(max(highs))
        if high - low <= goal or (sweep % SWEEPS == 0 and high - low > 0.9 * spread):
            break
        spread = high - low if sweep % SWEEPS == 0 else spread
    if high - low > goal and insist:
        return scale * _solve_linear(sparse.vstack(chains, "csr"), gain / scale, goal, total)
    return scale * (total.astype(float) + shift * (low + high) / 2)


def _solve_linear(chain: Any, gain: np.ndarray, goal: float, guess: np.ndarray) -> np.ndarray:
    """For chains that mix slowly. Krylov suits tangled ones; those that defeat it factor well."""
    from scipy.sparse.linalg import bicgstab, splu

    system = sparse.eye_array(len(gain), format="csr") - chain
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
    for _ in counted(iterations, "iterations"):
        rows = _rows(actions)
        chain, rewards = table.transitions[rows], table.rewards.ravel()[rows]
        endless = _recurrent(chain)
        if rewards[endless].any():
            return failed
        chain = sparse.diags_array(1.0 * ~endless) @ chain
        values = np.where(endless, 0, values)
        rounding, gain = (
            _rounding(values, abs(table.rewards).max()),
            one_step(rewards, 1, chain @ values) - values,
        )
        values = values + _accumulate([chain], gain, rounding / 4, True)
        q = _q(table, 1, values)
        backed, _, better = _review(table, q, actions, 1e3 * rounding)
        residuals.append(float(abs(backed - values).max()))
        polished = polished + 1 if (better == actions).all() else 0
        actions = _wait(table, actions, better)
        if polished and (residuals[-1] <= 1e3 * rounding or polished > 2):
            # No action is better, so the error is the residual summed over the moves left.
            moves = _accumulate([chain], 1.0 * ~endless, 1e-2, True)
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
