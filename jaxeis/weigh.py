"""Weigh residuals by how long play stays in them.

With Q one step ahead of a value V, V* - V is the value of the same game with Q - V for its
rewards, and V^π - V is what the policy π earns in that game. The audited states stand for all the
others, which makes that game finite. It is solved on the host, by the exact solver.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .backup import preference
from .iterate import solve_table
from .table import Table

MARGIN = 2  # standard errors
SAFETY = 1.25  # the worst of a sample of states falls short of the worst of all
SUSPECT_SHARE = 0.25  # of a random state's radius: a suspect is rare, so it stands for less
SAME = 1e-5  # states whose places are closer than this pool their draws
FARTHEST_PATCH = 4  # in compressed places; no state farther off than this is a neighbour
NEGLIGIBLE = 1e-4  # the reach below which a state where the simulator fails is passed over


class Sample(NamedTuple):
    """G audited states, with A actions, R replicates, M successors and E coordinates.

    Attributes:
        live, start, suspect, reach, maximizer: [G]. A suspect was chosen for its residual.
        places: [G, E]. The last coordinate is the side.
        legal, chances: [G, A].
        residuals: [G, R, A], independent estimates of Q - V.
        weights, ended, successors: [G, A, M] and [G, A, M, E].
    """

    live: Any
    start: Any
    suspect: Any
    reach: Any
    maximizer: Any
    places: Any
    legal: Any
    chances: Any
    residuals: Any
    weights: Any
    ended: Any
    successors: Any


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
    state the nearest one that was drawn at random, or itself for a suspect."""

    table: Table
    variances: np.ndarray
    neighbours: np.ndarray
    starts: np.ndarray
    discount: float


def weigh(sample: Sample, discount: float) -> Verdict:
    """The verdict, in float64."""
    sample = Sample(*map(np.asarray, sample))
    with np.errstate(all="ignore"):  # what is not finite is dealt with below
        residuals = np.where(sample.legal[:, None], sample.residuals.astype(float), 0)
        best = preference(residuals.mean(1).T, sample.legal.T, sample.maximizer).max(0)
        broken = (
            np.isnan(residuals).any((1, 2)) | ~(abs(best) < 1e30) | ~(sample.chances.sum(1) > 0)
        )
    broken &= sample.live
    kept, failed = np.flatnonzero(sample.live & ~broken), broken & (sample.reach > NEGLIGIBLE)
    fields = np.zeros((3, len(broken)))
    if failed.any() or not sample.start[kept].any():
        fields[0, failed] = np.nan
        return Verdict(np.nan, np.nan, 0.0, *fields)
    # Far states may have residuals so large that their rounding would swamp all others.
    limit = 1e10 * (abs(best[kept][sample.start[kept]]).max() + 0.01)
    sample = Sample(*(x[kept] for x in sample._replace(residuals=residuals.clip(-limit, limit))))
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
    found = [_gap(game, sure)]
    found.append(found[0] if abs(sure - chances)[:, :-1].max() < 1e-6 else _gap(game, chances))
    (error, _, visits), (shortfall, noise, more) = found

    worse = np.where(
        abs(table.rewards[played, states]) > abs(table.rewards[top, states]), played, top
    )
    own = sample.residuals[np.arange(len(node)), :, greedy[node]]
    # States with the same features can differ, and pooling must not average that away.
    unpooled = abs(own.mean(1)) - 2 * MARGIN * own.std(1)
    floor = SAFETY * unpooled[sample.start].max()
    return Verdict(
        max(error, floor),
        max(shortfall, floor),
        noise,
        table.rewards[worse, states][node],
        np.sqrt(game.variances[worse, states])[node],
        np.maximum(visits, more)[node],
    )


def _gap(game: _ErrorGame, chances: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The most that either player gains on the value by a best response to the policy [A, S + 1];
    the part of that which is noise; and the visits [S + 1] that such play pays to each state."""
    table, size = game.table, len(game.table.terminal)
    states, starts = np.arange(size), np.flatnonzero(game.starts)
    mean = (chances * table.rewards).sum(0)
    accuracy = max(abs(mean[starts]).max() / 20, 1e-30)
    gap, noise, most = 0.0, 0.0, np.zeros(size)
    for sign, fixed in (1, ~table.maximizer), (-1, table.maximizer):
        against, actions = table.following(chances, fixed), np.zeros(size, int)
        if (~fixed & ~table.terminal).any():
            actions = solve_table(against, game.discount, accuracy, 200).actions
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
        gap = max(gap, (sign * visits @ rewards + MARGIN * np.sqrt(drawn + placed)).max())
        noise, most = max(noise, 2 * MARGIN * np.sqrt(drawn.max())), np.maximum(most, visits.max(0))
    return SAFETY * gap, SAFETY * noise, most


def _error_game(sample: Sample, discount: float) -> tuple[_ErrorGame, np.ndarray, np.ndarray]:
    """The game; each audited state's index in it [G]; and an audited state for each index [S]."""
    places = _compressed(sample.places)
    labels = np.column_stack([np.rint(places / SAME), sample.maximizer, sample.legal])
    _, first, node = np.unique(labels, axis=0, return_index=True, return_inverse=True)
    size, (count, replicates, actions) = len(first), sample.residuals.shape
    pool = sparse.csr_array((np.ones(count), (node, np.arange(count))), (size + 1, count))
    draws = np.maximum(pool.sum(1), 1)[:, None] * replicates
    means = pool @ sample.residuals.sum(1) / draws
    squares = pool @ ((sample.residuals - means[node, None]) ** 2).sum(1)
    random = (pool @ ~sample.suspect)[:-1] > 0

    weights = np.where(sample.legal[..., None], sample.weights, 0).astype(float)
    sources, taken, _ = edges = np.nonzero(weights > 0)
    targets, shares, neighbours = _stand_ins(
        places[first], random, node[sources], _compressed(sample.successors[edges])
    )
    targets = np.where(sample.ended[edges], size, targets)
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
    game = _ErrorGame(
        table, variances, np.append(neighbours, size), pool @ sample.start > 0, discount
    )
    return game, node, first


def _compressed(places: np.ndarray) -> np.ndarray:
    """Far places drawn in, since few states are audited there; and the two sides far apart."""
    places = np.arcsinh(np.nan_to_num(places.astype(float)))
    places[..., -1] *= 1e3
    return places


def _stand_ins(
    places: np.ndarray, random: np.ndarray, sources: np.ndarray, successors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of N successors, two of the S states [2, N] and their shares; and for each state,
    the nearest other that is `random`."""
    from scipy.spatial import KDTree

    common, rare = np.flatnonzero(random), np.flatnonzero(~random)
    tree = KDTree(places[common])
    distance, nearest = tree.query(successors)
    nearest = common[nearest]
    if len(rare):
        other, suspect = KDTree(places[rare]).query(successors)
        nearest = np.where(other < SUSPECT_SHARE * distance, rare[suspect], nearest)
    gaps, near = tree.query(places, 2)
    spacing = np.minimum(np.where(random, gaps[:, 1], gaps[:, 0]), 1)
    neighbours = np.where(
        random & (gaps[:, 1] < 1), common[near[:, 1] % len(common)], range(len(places))
    )

    # A move too short to leave its state's patch leaves it with a chance, so that drift is kept.
    moves = successors - places[sources]
    length = np.linalg.norm(moves, axis=1)
    short = np.flatnonzero(
        (((places[nearest] - places[sources]) * moves).sum(1) <= 0) & (length > 0)
    )
    nearest[short] = sources[short]
    ahead, leaves = nearest.copy(), np.zeros(len(nearest))
    for candidates in common, np.arange(len(places)):
        tree, step = KDTree(places[candidates]), np.maximum(spacing[sources], SAME)
        while len(trying := short[(leaves[short] == 0) & (step[short] < FARTHEST_PATCH)]):
            step *= 3
            origin, direction = places[sources[trying]], moves[trying] / length[trying, None]
            found = candidates[tree.query(origin + step[trying, None] * direction)[1]]
            advance = ((places[found] - origin) * direction).sum(1)
            patch = advance * np.where(random[sources[trying]], 1, SUSPECT_SHARE)
            ahead[trying] = found
            leaves[trying] = np.where(
                advance > 0, length[trying] / np.maximum(patch, length[trying]), 0
            )
    return np.stack([nearest, ahead]), np.stack([1 - leaves, leaves]), neighbours
