"""A finite game as float64 sparse matrices on the host: what the exact solver works on."""

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy import sparse


class MalformedGame(ValueError):
    """Some state or action of a game makes no sense."""


def entries(matrix: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entry in these rows of a CSR matrix: its row's index in `rows`, and its position.

    On a few rows, this is ten times quicker than SciPy's indexing.
    """
    starts = matrix.indptr[rows]
    counts = matrix.indptr[rows + 1] - starts
    owners = np.repeat(np.arange(len(rows)), counts)
    return owners, np.arange(len(owners)) + (starts + counts - counts.cumsum())[owners]


@dataclasses.dataclass(frozen=True)
class Table:
    """S states and A actions.

    Attributes:
        transitions: CSR [A * S, S]; row a * S + s is action a in state s. The rows of illegal
            actions and terminal states are empty.
        rewards, legal: [A, S]. A terminal state has every action, for no reward.
        maximizer, terminal: [S].
        precision: The relative rounding of the numbers that the table was made from.
        stakes: [A, S], what each reward's rounding is relative to, if not to the reward itself:
            it may be a mean in which large gains and losses cancel.
        doomed: [S], if any: states that cannot avoid a dead end. The table treats them as terminal.
    """

    transitions: Any
    rewards: np.ndarray
    legal: np.ndarray
    maximizer: np.ndarray
    terminal: np.ndarray
    precision: float
    stakes: np.ndarray | None = None
    doomed: np.ndarray | None = None

    @staticmethod
    def checked(
        transitions: Any,
        rewards: np.ndarray,
        legal: np.ndarray,
        maximizer: np.ndarray,
        terminal: np.ndarray,
        precision: float,
        name: Any = str,
        *,
        dead_ends: bool = False,
    ) -> "Table":
        """Clear what is unused and refuse a malformed model. `name(index)` describes a state.

        With `dead_ends`, live states may lack a legal action: `graph.avoid_dead_ends` comes next.
        """
        states = len(terminal)
        for state in np.flatnonzero(~terminal & ~legal.any(0) & (not dead_ends))[:1]:
            raise MalformedGame(f"State {name(state)} is not terminal, but has no legal action.")
        used = (legal & ~terminal).ravel()

        def refuse(rows: np.ndarray, problem: Any) -> None:
            for row in rows[:1]:
                where = f"state {name(row % states)}, action {row // states}"
                raise MalformedGame(f"In {where}, {problem(row)}.")

        matrix = sparse.csr_array(transitions, dtype=float, copy=True)
        matrix.data[~np.repeat(used, np.diff(matrix.indptr))] = 0
        matrix.eliminate_zeros()
        outside = (matrix.indices < 0) | (matrix.indices >= states)
        for wrong, problem in (
            (outside, f"a successor is not in 0 to {states - 1}"),
            (~(matrix.data >= 0), "a probability is negative or NaN"),
        ):
            rows = np.searchsorted(matrix.indptr, np.flatnonzero(wrong), "right") - 1
            refuse(rows, lambda _, problem=problem: problem)
        rewards = np.where(used, rewards.ravel(), 0).astype(float)
        hint = "keep rewards finite, and rule actions out with `legal`"
        unbounded = np.flatnonzero(~np.isfinite(rewards))
        refuse(unbounded, lambda row: f"the reward is {rewards[row]}; {hint}")
        matrix.sum_duplicates()  # SciPy's graph searches can hang on them
        sums = matrix @ np.ones(states)
        off = np.flatnonzero(used & ~(abs(sums - 1) <= 1e-4))
        refuse(off, lambda row: f"the probabilities sum to {sums[row]:g}, not 1")
        matrix.data /= np.repeat(sums, np.diff(matrix.indptr))
        if max(matrix.nnz, matrix.shape[0]) < 2**31:  # half the memory traffic
            matrix.indices, matrix.indptr = (
                x.astype(np.int32) for x in (matrix.indices, matrix.indptr)
            )
        legal = np.ascontiguousarray(legal | terminal)
        return Table(matrix, rewards.reshape(legal.shape), legal, maximizer, terminal, precision)

    @functools.cached_property
    def blocks(self) -> list["Table"]:
        """Runs of states, each with transitions [A * n, S], that fit a cache and suit a thread."""
        actions, states = self.legal.shape
        count = -(-actions * states // 2**18)
        if count == 1:
            return [self]
        rows = np.arange(actions * states).reshape(actions, states)
        parts = (rows, self.rewards, self.legal, self.maximizer, self.terminal)
        pieces = zip(*(np.array_split(x, count + count % 2, -1) for x in parts), strict=True)
        return [
            Table(
                self.transitions[own.ravel()], r.copy(), legal.copy(), movers, ends, self.precision
            )
            for own, r, legal, movers, ends in pieces
        ]

    def _rows(self, states: np.ndarray) -> np.ndarray:
        """The rows [A * n] of states [n]."""
        return (np.arange(0, self.legal.size, len(self.terminal))[:, None] + states).ravel()

    def expected(self, states: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The mean [A, n] of `values` [S] at the successors of states [n]."""
        matrix, rows = self.transitions, self._rows(states)
        owners, at = entries(matrix, rows)
        terms = matrix.data[at] * values[matrix.indices[at]]
        return np.bincount(owners, terms, len(rows)).reshape(-1, len(states))

    def part(self, states: np.ndarray, discount: float, values: np.ndarray) -> "Table":
        """The game within sorted states [n]. A move out of them also earns the discounted `values`
        [S], and leads to an ending: state n, which exists only if there is such a move."""
        owners, at = entries(self.transitions, self._rows(states))
        after, chances, count = self.transitions.indices[at], self.transitions.data[at], len(states)
        columns = np.searchsorted(states, after)
        leaves = states[columns % count] != after
        columns[leaves], extra = count, int(leaves.any())
        size, actions = count + extra, len(self.legal)
        rows = owners + extra * (owners // count)
        later = np.bincount(rows, leaves * chances * values[after], actions * size)

        def padded(array: np.ndarray, fill: Any) -> np.ndarray:
            ending = np.full((*array.shape[:-1], extra), fill)
            return np.concatenate([array[..., states], ending], -1)

        return Table(
            sparse.csr_array((chances, (rows, columns)), (actions * size, size)),
            padded(self.rewards, 0.0) + discount * later.reshape(actions, size),
            padded(self.legal, True),
            padded(self.maximizer, True),
            padded(self.terminal, True),
            self.precision,
        )

    def following(self, policy: np.ndarray, where: np.ndarray) -> "Table":
        """The game in which the states `where` [S] must play `policy` [A, S], as their action 0."""
        actions, states = self.legal.shape
        where = where & ~self.terminal
        rows = np.arange(actions * states).reshape(actions, states)
        targets = np.where(where, rows[:1], rows).ravel()
        mixer = sparse.csr_array(
            (np.where(where, policy, 1).ravel(), (targets, rows.ravel())), shape=(rows.size,) * 2
        )
        mixer.eliminate_zeros()
        stakes = abs(self.rewards) if self.stakes is None else self.stakes
        return dataclasses.replace(
            self,
            transitions=mixer @ self.transitions,
            rewards=(mixer @ self.rewards.ravel()).reshape(rows.shape),
            legal=np.where(where, rows < states, self.legal),
            stakes=(mixer @ stakes.ravel()).reshape(rows.shape),
        )
