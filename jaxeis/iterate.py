"""Solve a `Table` in float64, with a bound on the error.

The method is modified policy iteration. With T the Bellman operator and d = TV - V, the optimal
value lies between TV + γ/(1-γ) min d and TV + γ/(1-γ) max d (MacQueen's bounds), whatever V is.
So the acceleration cannot spoil the answer. Near discount 1, the states are solved in stages from
the ends of the game backwards, and the length of play takes the place of 1/(1-γ).

The methods improve `values` in place, so that Ctrl-C finds the work so far.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from . import graph
from .backup import best_action, best_value, one_step, preference
from .chains import accumulate, each
from .graph import Stage, rows_of
from .progress import counted
from .table import Table

EPS = float(np.finfo(float).eps)
PATIENT = 0.99  # above this discount, sweeps alone are slow, and 1/(1-γ) can dwarf a game's length
CRAWL = 30  # improvements; after more, a few switches at a time mean news is crossing a long path
FORBIDDING = 1e6  # a loss of this many errors rules an action out; a larger one only adds rounding


class Solved(NamedTuple):
    """Values and actions [S]; the solver's error bound; the effective horizon, by which that bound
    multiplies a residual; each iteration's residual; and whether Ctrl-C cut it short."""

    values: np.ndarray
    actions: np.ndarray
    error: float
    horizon: float
    residuals: list[float]
    interrupted: bool = False


def solve_table(
    table: Table, discount: float, tolerance: float, iterations: int, start: Any = None
) -> Solved:
    """Iterate from `start` [S] until the bound is within `tolerance`, or down to rounding."""
    values = np.zeros(len(table.terminal))
    residuals: list[float] = []
    if start is not None:
        np.copyto(values, start, where=np.isfinite(start) & ~table.terminal)
    try:
        solved = _solve(table, discount, tolerance, iterations, values, residuals)
        if PATIENT < discount < 1 and solved.error > tolerance:
            return _by_length_of_play(table, discount, solved)
        return solved
    except KeyboardInterrupt:
        return _so_far(table, discount, values, residuals)


def carried(
    table: Table,
    discount: float,
    values: np.ndarray,
    errors: np.ndarray,
    enough: float = 0.0,
    doubt: float = 0.0,
) -> float:
    """How far `errors` [A, S] in the backups of a fixed point `values` [S] can move it.

    That is the value of another game, in which one player collects the errors, and pays whatever
    an action loses against the best, less our `doubt` about that. A rough bound will do if it is
    below `enough`. At discount 1 it is infinite if good actions can collect errors for ever.
    """
    scores = preference(_q(table, discount, values), table.legal, table.maximizer)
    losses = np.maximum(scores.max(0) - scores - doubt, 0)
    gains = np.where(table.legal & ~table.terminal, errors - losses, 0)
    if (most := float(gains.max())) <= 0:
        return 0.0
    if (rough := most * _horizon(discount)) <= enough:
        return rough
    rewards, alone = np.maximum(gains / most, -FORBIDDING), np.ones_like(table.maximizer)
    collecting = dataclasses.replace(table, rewards=rewards, maximizer=alone)
    # A tenth of one move's error is close enough, and stopping early still gives a bound.
    total = _solve(collecting, discount, 0.1, 1000, np.zeros_like(values), [])
    return min(rough, most * (float(total.values.max()) + total.error))


def _horizon(discount: float) -> float:
    return 1 / (1 - discount) if discount < 1 else np.inf


def _so_far(table: Table, discount: float, values: np.ndarray, residuals: list[float]) -> Solved:
    """Unfinished values, bounded by their residual."""
    q, horizon = _q(table, discount, values), _horizon(discount)
    residual = float(abs(best_value(q, table.legal, table.maximizer) - values).max())
    residual += _rounding(values, abs(table.rewards).max())
    actions, error = best_action(q, table.legal, table.maximizer), residual and residual * horizon
    return Solved(values, actions, error, horizon, residuals, interrupted=True)


def _by_length_of_play(table: Table, discount: float, solved: Solved) -> Solved:
    """A closer bound where play ends: a residual counts only while something is at stake."""
    values, q = solved.values, _q(table, discount, solved.values)
    residual = float(abs(best_value(q, table.legal, table.maximizer) - values).max())
    residual += _rounding(values, abs(table.rewards).max())
    at_stake = (table.transitions @ abs(values) > 0).reshape(q.shape)
    at_stake |= (table.rewards != 0) | (values != 0)
    error = carried(table, discount, values, residual * at_stake)
    if error >= solved.error:
        return solved
    return solved._replace(error=error, horizon=max(1, error / residual))


def _solve(
    table: Table,
    discount: float,
    tolerance: float,
    iterations: int,
    values: np.ndarray,
    residuals: list[float],
) -> Solved:
    if discount > PATIENT and (stages := graph.stages(table)):
        return _backwards(table, discount, tolerance, iterations, values, stages)
    return _iterate(table, discount, tolerance, iterations, values, residuals)


def _backwards(
    table: Table,
    discount: float,
    tolerance: float,
    iterations: int,
    values: np.ndarray,
    stages: list[Stage],
) -> Solved:
    """One backup for each stage without cycles, and iteration within the others.

    No backup enlarges an error, so the stages' errors add up at worst.
    """
    actions, residuals, error, horizon = np.zeros(len(values), int), [0.0], 0.0, 0.0
    cycles, largest = sum(stage.cyclic for stage in stages), abs(table.rewards).max()
    for index in counted(len(stages), "stages"):
        states, cyclic = stages[index]
        if not cyclic:
            q = one_step(table.rewards[:, states], discount, table.expected(states, values))
            choice = q, table.legal[:, states], table.maximizer[states]
            values[states], actions[states] = best_value(*choice), best_action(*choice)
            continue
        part = table.part(states, discount, values)
        own = np.append(values[states], 0)[: len(part.terminal)]
        try:
            solved = _iterate(part, discount, tolerance / (2 * cycles), iterations, own, [])
        finally:
            values[states] = own[: len(states)]
        actions[states] = solved.actions[: len(states)]
        error, horizon = error + solved.error, horizon + solved.horizon
        residuals = max(residuals, solved.residuals, key=len)
    rounding, depth = _rounding(values, largest), min(len(stages), _horizon(discount))
    if discount == 1 and cycles:
        actions = _ending(table, _q(table, 1, values), actions, 1e3 * rounding)
    horizon = min(horizon + depth, _horizon(discount))
    return Solved(values, actions, error + depth * rounding, horizon, residuals)


def _iterate(
    table: Table,
    discount: float,
    tolerance: float,
    iterations: int,
    values: np.ndarray,
    residuals: list[float],
) -> Solved:
    if discount < 1:
        return _discounted(table, discount, tolerance, iterations, values, residuals)
    # A discount just below 1 makes every policy's value finite, and prefers a sure gain now to
    # the same gain after endless free moves. Its policy then starts the undiscounted iteration.
    nearly = _discounted(table, 1 - 1e-7, 0.0, iterations, values, residuals)
    return _undiscounted(table, nearly, iterations)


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
    backed, current = best_value(q, table.legal, table.maximizer), q.ravel()[rows_of(actions)]
    worse, actions = np.flatnonzero(abs(backed - current) > slack), actions.copy()
    actions[worse] = best_action(*(x.take(worse, -1) for x in (q, table.legal, table.maximizer)))
    return _Review(backed, current, actions)


def _wait(table: Table, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Both players switching at once can cycle. It cannot if the maximizer waits until the
    minimizer is content (Hoffman and Karp)."""
    return np.where(table.maximizer, old, new) if (old != new)[~table.maximizer].any() else new


def _discounted(
    table: Table,
    discount: float,
    tolerance: float,
    iterations: int,
    values: np.ndarray,
    residuals: list[float],
) -> Solved:
    reach, live, blocks = discount / (1 - discount), ~table.terminal, table.blocks
    two_players = (table.maximizer & live).any() and (~table.maximizer & live).any()
    cuts, largest = np.cumsum([len(x.terminal) for x in blocks])[:-1], abs(table.rewards).max()
    actions = np.concatenate(each(lambda x: x.legal.argmax(0), blocks))
    record, stalled, unchanged, careful, untried = np.inf, 0, 0, False, live

    def review(block: Table, actions: np.ndarray) -> _Review:
        return _review(
            block, block.rewards if blank else _q(block, discount, values), actions, slack
        )

    def chain(block: Table, actions: np.ndarray) -> Any:
        matrix = block.transitions[rows_of(actions)]
        # The next backup corrects a rough evaluation, so that needs only single precision.
        matrix.data = np.multiply(matrix.data, discount, dtype=float if settled else np.float32)
        return matrix

    for _ in counted(iterations, "iterations"):
        blank, slack = not values.any(), _rounding(values, largest)
        reviews = each(review, blocks, np.split(actions, cuts))
        backed, current, better = map(np.concatenate, zip(*reviews, strict=True))
        change, rounding = backed - values, _rounding(backed, largest)
        low, high = float(change.min()), float(change.max())
        residuals.append(span := high - low)
        # Where play may end, extrapolating over a long horizon would only magnify the residual.
        may_end = discount > PATIENT and low <= 0 <= high
        centre = 0.0 if may_end else (low + high) / 2
        error = reach * max(high - centre, centre - low) + rounding * (1 + reach)
        record, stalled = min(record, span), 0 if span < record else stalled + 1
        unchanged = unchanged + 1 if (better == actions).all() else 0
        if error <= tolerance or span <= 4 * rounding or unchanged > 4:  # only rounding is left
            break
        if two_players and discount > PATIENT and (untried & (better != actions)).any():
            untried, stalled = untried & (better == actions), 0  # that is news, not a cycle
        careful |= two_players and stalled > 20
        crawling = len(residuals) > CRAWL and 0 < (better != actions).mean() < 0.01
        actions = _wait(table, actions, better) if careful else better
        gain = np.where(actions == better, backed, current) - values if careful else change
        settled, goal = careful or unchanged > 0, 0 if careful else tolerance / (1 + reach)
        if not settled:  # little accuracy is needed while the policy still changes
            goal = max(goal, span * min(0.03, span / residuals[0]))
        chains, shift = each(chain, blocks, np.split(actions, cuts)), reach * live.all()
        values += accumulate(chains, gain, max(goal, rounding), settled, shift)
        if crawling and discount > PATIENT and not careful:
            for _ in range(CRAWL):  # each takes the news one state further, as an improvement does
                values[:] = best_value(_q(table, discount, values), table.legal, table.maximizer)
    values[:] = np.where(live, backed + reach * centre, 0)
    return Solved(values, better, error, 1 + reach, residuals)


def _undiscounted(table: Table, nearly: Solved, iterations: int) -> Solved:
    """Policy iteration at discount 1. Play that never ends is worth 0 if it pays nothing."""
    values, actions, residuals = nearly.values, nearly.actions, nearly.residuals
    failed, polished = Solved(values, actions, np.inf, np.inf, residuals), 0
    for iteration in counted(iterations + 1, "iterations"):
        rows = rows_of(actions)
        chain, rewards = table.transitions[rows], table.rewards.ravel()[rows]
        endless = graph.recurrent(chain)
        if rewards[endless].any():
            if iteration:
                return failed
            # Even that discount can prefer a small cost for ever to a very long way out.
            labels = graph.strong_parts(chain)
            free = endless & ~np.isin(labels, labels[endless & (rewards != 0)])
            actions = graph.towards(table, free, actions, table.legal)
            continue
        chain = sparse.diags_array(1.0 * ~endless) @ chain
        values[endless] = 0
        rounding = _rounding(values, abs(table.rewards).max())
        gain = one_step(rewards, 1, chain @ values) - values
        values += accumulate([chain], gain, rounding / 4, True)
        q, rounding = _q(table, 1, values), _rounding(values, abs(table.rewards).max())
        backed, _, better = _review(table, q, actions, 1e3 * rounding)
        residuals.append(float(abs(backed - values).max()))
        polished = polished + 1 if (better == actions).all() else 0
        actions = _wait(table, actions, better)
        if polished and (residuals[-1] <= 1e3 * rounding or polished > 2):
            # No action is better, so the error is the residual summed over the moves left.
            moves = accumulate([chain], 1.0 * ~endless, 1e-2, True)
            horizon = 1 + 1.02 * float(moves.max())
            actions = _ending(table, q, actions, 1e3 * rounding)
            return Solved(values, actions, (residuals[-1] + rounding) * horizon, horizon, residuals)
    return failed


def _ending(table: Table, q: np.ndarray, actions: np.ndarray, slack: float) -> np.ndarray:
    """Where the policy would never end, an equally good action that moves towards an ending."""
    scores = preference(q, table.legal, table.maximizer)
    return graph.towards(table, table.terminal, actions, scores >= scores.max(0) - slack)
