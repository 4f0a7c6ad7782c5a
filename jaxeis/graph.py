"""Where play can lead in a `Table`, whatever the rewards and the probabilities."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .table import MalformedGame, Table, entries

STAGE = 512  # states; iterating on fewer costs as much, since NumPy's overhead dominates
MAX_LEVELS = 2**16  # each costs about 0.1 ms; a deeper table is left to policy iteration
TANGLED = 0.9  # if one cycle holds this share of the states, ordering the rest saves nothing


class Stage(NamedTuple):
    """Sorted states [n] whose successors are in earlier stages or, if `cyclic`, in this one."""

    states: np.ndarray
    cyclic: bool


def strong_parts(graph: Any) -> np.ndarray:
    """Labels [S], equal for states that can reach each other."""
    from scipy.sparse.csgraph import connected_components

    return connected_components(graph, connection="strong")[1]


def stages(table: Table) -> list[Stage]:
    """The states, from the ends of the game backwards; empty if ordering them would not help."""
    actions, size = table.legal.shape
    if size <= STAGE:
        return []
    graph = sparse.hstack([sparse.eye_array(size, format="csr")] * actions) @ table.transitions
    labels = strong_parts(graph)
    if np.bincount(labels).max() >= TANGLED * size:
        return []
    sources, targets = np.repeat(labels, np.diff(graph.indptr)), labels[graph.indices]
    within = sources == targets
    levels = _levels(sources[~within], targets[~within], labels.max() + 1)
    if levels is None:
        return []
    cyclic = np.bincount(levels[sources[within]], minlength=levels.max() + 1) > 0
    order, found, first, open_cycle = levels[labels].argsort(kind="stable"), [], 0, False
    for last, has_cycle in zip(np.bincount(levels[labels]).cumsum(), cyclic, strict=True):
        open_cycle = open_cycle or bool(has_cycle)
        if not open_cycle or last - first >= STAGE or last == size:
            found.append(Stage(np.sort(order[first:last]), open_cycle))
            first, open_cycle = last, False
    return found


def _levels(sources: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray | None:
    """The longest path [count] from each node of an acyclic graph; None past `MAX_LEVELS`."""
    into = sparse.csr_array((np.ones(len(sources), bool), (targets, sources)), (count, count))
    waiting, levels = np.bincount(into.indices, minlength=count), np.zeros(count, int)
    ready = np.flatnonzero(waiting == 0)
    for level in range(MAX_LEVELS):
        levels[ready], before = level, into.indices[entries(into, ready)[1]]
        if not len(before):
            return levels
        np.subtract.at(waiting, before, 1)
        ready = np.unique(before[waiting[before] == 0])
    return None


def recurrent(chain: Any) -> np.ndarray:
    """The states [S] of a chain's closed classes, terminal states included."""
    labels = strong_parts(chain)
    sources = np.repeat(labels, np.diff(chain.indptr))
    leaks = np.zeros(labels.max() + 1, bool)
    leaks[sources[sources != labels[chain.indices]]] = True
    return ~leaks[labels]


def towards(table: Table, ends: np.ndarray, actions: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Actions [S]; where they never reach `ends` [S], one of `allowed` [A, S] that gets nearer."""
    from scipy.sparse.csgraph import dijkstra

    def distances(graph: Any) -> np.ndarray:
        return dijkstra(graph.T, indices=np.flatnonzero(ends), unweighted=True, min_only=True)

    chain = table.transitions[rows_of(actions)]
    if not ends.any() or not (recurrent(chain) & ~ends).any():
        return actions
    options = np.flatnonzero(allowed & np.isinf(distances(chain)))
    edges = table.transitions[options].tocoo()
    rows, size = options[edges.row], len(actions)
    far = distances(chain + sparse.csr_array((edges.data, (rows % size, edges.col)), chain.shape))
    closer = rows[far[edges.col] < far[rows % size]]
    actions = actions.copy()
    actions[closer % size] = closer // size
    return actions


def rows_of(actions: np.ndarray) -> np.ndarray:
    """The table's rows [S] for actions [S]."""
    return actions * len(actions) + np.arange(len(actions))


def avoid_dead_ends(
    table: Table, starts: np.ndarray, fix: str, name: Callable[[int], str] = str
) -> Table:
    """The table in which no legal action risks a dead end: a live state with no legal action.

    A state that loses all its actions is doomed too. No state in the mask `starts` [S] may be, and
    `fix` says what to do then. `name(index)` describes a state.
    """
    size, legal = len(starts), table.legal.copy()
    fresh = np.flatnonzero(~legal.any(0))
    if not len(fresh):
        return table
    into, cause = table.transitions.T.tocsr(), np.arange(size)

    def refuse(state: int, problem: str) -> MalformedGame:
        return MalformedGame(
            f"State {name(cause[state])} is not terminal, but has no legal action, and {problem}."
        )

    while len(fresh):
        owners, at = entries(into, fresh)
        rows, doomed = into.indices[at], fresh[owners]
        for k in np.flatnonzero(table.maximizer[rows % size] != table.maximizer[doomed])[:1]:
            raise refuse(
                doomed[k],
                f"the opponent can steer play there from state {name(rows[k] % size)}. Give it an "
                "action, such as a pass, or make it terminal",
            )
        new = legal.flat[rows]
        legal.flat[rows], states = False, rows[new] % size
        cause[states] = cause[doomed[new]]
        fresh = np.unique(states[~legal[:, states].any(0)])
    doomed = np.asarray(~legal.any(0))
    for state in np.flatnonzero(doomed & starts)[:1]:
        forced = f"cannot avoid it from the start {name(state)}"
        how = "can start there" if cause[state] == state else forced
        raise refuse(state, f"play {how}. Give it an action, make it terminal, or {fix}")
    transitions = sparse.diags_array(1.0 * legal.ravel()) @ table.transitions
    transitions.eliminate_zeros()
    return dataclasses.replace(
        table,
        transitions=transitions,
        rewards=table.rewards * legal,
        legal=legal | doomed,
        terminal=table.terminal | doomed,
        stakes=None if table.stakes is None else table.stakes * legal,
        doomed=doomed,
    )
