"""Weigh residuals by how long play stays in them.

With Q one step ahead of a value V, V* - V is the value of the same game with Q - V for its
rewards, and V^π - V is what the policy π earns in that game. The audited states stand for all the
others, which makes that game finite. It is solved on the host, by the exact solver.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from . import batch
from .backup import preference
from .iterate import solve_table
from .measure import Edges
from .standins import SAME, compressed, stand_ins
from .table import Table
from .walk import Visited

MARGIN = 2  # standard errors
NEGLIGIBLE = 1e-4  # the reach below which a state where the simulator fails is passed over


class Sample(NamedTuple):
    """G audited states, with A actions and R replicates.

    Attributes:
        visited: With places in place of features, and no states.
        suspect, maximizer: [G]. A suspect was chosen for its residual, and the others at random.
        sure_visits: [G], the discounted visits that play from some start is known to pay.
        legal, chances: [G, A].
        residuals: [G, R, A], independent estimates of Q - V.
    """

    visited: Visited
    suspect: Any
    sure_visits: Any
    maximizer: Any
    legal: Any
    chances: Any
    residuals: Any
    edges: Edges


class Verdict(NamedTuple):
    """What the residuals at G audited states add up to, at the worst start.

    Attributes:
        error: Of the value; NaN if the simulator or the value failed where play goes.
        shortfall: How much less than the value the policy may earn, against a best response.
        noise: The part of these that is owed to the audit's own sampling.
        residual, standard_error: [G], of the best action or the policy's, whichever is larger.
        visits: [G], the most discounted visits that play from one start pays to each state.
    """

    error: Any
    shortfall: Any
    noise: Any
    residual: Any
    standard_error: Any
    visits: Any


class _ErrorGame(NamedTuple):
    """A table over S states and an ending; the variances [A, S + 1] of its rewards; and for each
    state the nearest one that was drawn at random, or itself for a suspect. Of the `starts`, those
    that were not `sampled` are made-up peaks."""

    table: Table
    variances: np.ndarray
    neighbours: np.ndarray
    starts: np.ndarray
    sampled: np.ndarray
    discount: float


def weigh(sample: Sample, discount: Any) -> Verdict:
    """The verdict, in float64."""
    sample, discount = jax.tree.map(np.asarray, sample), float(discount)
    with np.errstate(all="ignore"):  # what is not finite is dealt with below
        residuals = np.where(sample.legal[:, None], sample.residuals.astype(float), 0)
        best = preference(residuals.mean(1).T, sample.legal.T, sample.maximizer).max(0)
        broken = (
            np.isnan(residuals).any((1, 2)) | ~(abs(best) < 1e30) | ~(sample.chances.sum(1) > 0)
        )
    broken &= sample.visited.live
    kept, failed = (
        np.flatnonzero(sample.visited.live & ~broken),
        broken & (sample.visited.reach > NEGLIGIBLE),
    )
    fields = np.zeros((3, len(broken)))
    if failed.any() or not (sample.visited.start & sample.visited.usual)[kept].any():
        fields[0, failed] = np.nan
        return Verdict(np.nan, np.nan, 0.0, *fields)
    # Far states may have residuals so large that their rounding would swamp all others.
    limit = 1e10 * (abs(best[kept][sample.visited.start[kept]]).max() + 0.01)
    sample = batch.take(sample._replace(residuals=residuals.clip(-limit, limit)), kept)
    *totals, fields[0, kept], fields[1, kept], fields[2, kept] = _verdict(sample, discount)
    return Verdict(*totals, *fields)


def _verdict(sample: Sample, discount: float) -> Verdict:
    game, node, first = _error_game(sample, discount)
    table, states = game.table, np.arange(len(first) + 1)
    chances = np.pad(sample.chances[first].T.astype(float), ((0, 0), (0, 1)), constant_values=1)
    chances /= chances.sum(0)
    # The value is judged by the best actions; those are the policy's unless clearly beaten, since
    # a maximum over noisy residuals would dodge the rare losses that the audit came to find.
    scores, played = preference(table.rewards, table.legal, table.maximizer), chances.argmax(0)
    top = scores.argmax(0)
    doubt = 4 * np.sqrt(game.variances[top, states] + game.variances[played, states])
    greedy = np.where(scores[top, states] - scores[played, states] > doubt, top, played)
    sure = 1.0 * (np.arange(len(chances))[:, None] == greedy)
    # The worst of a sample of states falls short of the worst of all, and more in more dimensions.
    dimensions = (np.ptp(sample.visited.features[sample.visited.start], axis=0) > 0).sum()
    safety, steepest = np.clip(1 + dimensions / 6, 1.25, 2), 1 + dimensions / 2
    found = [_gap(game, sure, steepest)]
    same = abs(sure - chances)[:, :-1].max() < 1e-6
    found.append(found[0] if same else _gap(game, chances, steepest))
    (error, _, visits), (shortfall, noise, more) = found

    worse = np.where(
        abs(table.rewards[played, states]) > abs(table.rewards[top, states]), played, top
    )
    own = sample.residuals[np.arange(len(node)), :, greedy[node]]
    # States with the same features can differ, and pooling must not average that away.
    unpooled = abs(own.mean(1)) - 2 * MARGIN * own.std(1)
    # Nor may a drift step over a narrow state that play is known to pass through.
    least = np.where(sample.visited.start & sample.visited.usual, 1, sample.sure_visits)
    floor = (unpooled * least).max()
    return Verdict(
        safety * max(error, floor),
        safety * max(shortfall, floor),
        safety * noise,
        table.rewards[worse, states][node],
        np.sqrt(game.variances[worse, states])[node],
        np.maximum(np.maximum(visits, more)[node], least),
    )


def _gap(game: _ErrorGame, chances: np.ndarray, steepest: float) -> tuple[float, float, np.ndarray]:
    """The most that either player gains on the value by a best response to the policy [A, S + 1];
    the part of that which is noise; and the visits [S + 1] that such play pays to each state.
    A made-up peak counts for up to `steepest` times the worst sampled start."""
    table, size = game.table, len(game.table.terminal)
    states, starts = np.arange(size), np.flatnonzero(game.starts)
    mean = (chances * table.rewards).sum(0)
    accuracy = max(abs(mean[starts]).max() / 20, 1e-30)
    gaps, noise, most = np.zeros(len(starts)), 0.0, np.zeros(size)
    for sign, fixed in (1, ~table.maximizer), (-1, table.maximizer):
        against, actions = table.following(chances, fixed), np.zeros(size, int)
        if (~fixed & ~table.terminal).any():
            solved = solve_table(against, game.discount, accuracy, 200)
            if solved.interrupted:
                raise KeyboardInterrupt
            actions = solved.actions
        system = (
            np.eye(size) - game.discount * against.transitions[actions * size + states].toarray()
        )
        visits = np.linalg.solve(system.T, np.eye(size)[:, starts]).T.clip(0)
        # Rounding leaves specks where there is no way through, and far residuals can be huge.
        visits[visits < 1e-13 * visits.max()] = 0
        rewards = against.rewards[actions, states]
        drawn = visits**2 @ game.variances[np.where(fixed, chances.argmax(0), actions), states]
        # A successor's residual is known only from the audited state that stands for it.
        rough = np.minimum(abs(mean - mean[game.neighbours]), abs(mean) + np.median(abs(mean)))
        placed = np.where(states == starts[:, None], 0, visits) ** 2 @ (rough**2 / 2)
        gaps = np.maximum(gaps, sign * visits @ rewards + MARGIN * np.sqrt(drawn + placed))
        noise, most = max(noise, 2 * MARGIN * np.sqrt(drawn.max())), np.maximum(most, visits.max(0))
    return min(gaps.max(), steepest * gaps[game.sampled[starts]].max()), noise, most


def _error_game(sample: Sample, discount: float) -> tuple[_ErrorGame, np.ndarray, np.ndarray]:
    """The game; each audited state's index in it [G]; and an audited state for each index [S]."""
    places = compressed(sample.visited.features, sample.visited.side)
    labels = np.column_stack([np.rint(places / SAME), sample.maximizer, sample.legal])
    _, first, node = np.unique(labels, axis=0, return_index=True, return_inverse=True)
    size, (count, replicates, actions) = len(first), sample.residuals.shape
    pool = sparse.csr_array((np.ones(count), (node, np.arange(count))), (size + 1, count))
    draws = np.maximum(pool.sum(1), 1)[:, None] * replicates
    means = pool @ sample.residuals.sum(1) / draws
    squares = pool @ ((sample.residuals - means[node, None]) ** 2).sum(1)
    random = (pool @ ~sample.suspect)[:-1] > 0

    weights = np.where(sample.legal[..., None], sample.edges.weights, 0).astype(float)
    sources, taken, _ = edges = np.nonzero(weights > 0)
    targets, shares, neighbours = stand_ins(
        places[first],
        random,
        node[sources],
        compressed(sample.edges.places[edges], sample.edges.sides[edges]),
    )
    targets = np.where(sample.edges.ended[edges], size, targets)
    rows = np.tile(taken * (size + 1) + node[sources], 2)
    matrix = sparse.csr_array(
        ((shares * weights[edges]).ravel(), (rows, targets.ravel())),
        (actions * (size + 1), size + 1),
    )
    matrix.data /= np.repeat(np.maximum(matrix.sum(1), 1e-300), np.diff(matrix.indptr))
    legal = np.pad(sample.legal[first].T, ((0, 0), (0, 1)), constant_values=True)
    ending = np.arange(size + 1) == size
    table = Table(matrix, means.T, legal, np.append(sample.maximizer[first], True), ending, 0.0)
    variances = (squares / (draws * (draws - 1))).T
    starts, sampled = (pool @ (sample.visited.start & x) > 0 for x in (True, sample.visited.usual))
    game = _ErrorGame(table, variances, np.append(neighbours, size), starts, sampled, discount)
    return game, node, first
