"""A finite game as float64 sparse matrices on the host: what the exact solver works on."""

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy import sparse


class MalformedGame(ValueError):
    """Some state or action of a game makes no sense."""


@dataclasses.dataclass(frozen=True)
class Table:
    """S states and A actions.

    Attributes:
        transitions: CSR [A * S, S]; row a * S + s is action a in state s. The rows of illegal
            actions and terminal states are empty.
        rewards, legal: [A, S]. A terminal state has every action, for no reward.
        maximizer, terminal: [S].
        precision: The relative rounding of the numbers that the table was made from.
    """

    transitions: Any
    rewards: np.ndarray
    legal: np.ndarray
    maximizer: np.ndarray
    terminal: np.ndarray
    precision: float

    @staticmethod
    def checked(
        transitions: Any,
        rewards: np.ndarray,
        legal: np.ndarray,
        maximizer: np.ndarray,
        terminal: np.ndarray,
        precision: float,
        name: Any = str,
    ) -> "Table":
        """Clear what is unused and refuse a malformed model. `name(index)` describes a state."""
        states = len(terminal)
        for state in np.flatnonzero(~terminal & ~legal.any(0))[:1]:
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
        refuse(np.flatnonzero(~np.isfinite(rewards)), lambda r: f"the reward is {rewards[r]}")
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
        return dataclasses.replace(
            self,
            transitions=mixer @ self.transitions,
            rewards=(mixer @ self.rewards.ravel()).reshape(rows.shape),
            legal=np.where(where, rows < states, self.legal),
        )
