"""Games given as tables."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from .core import Game
from .graph import avoid_dead_ends
from .noise import Choice
from .struct import as_number, is_concrete
from .table import Table


class TabularGame(Game):
    """A finite game whose states are the indices 0 to S - 1.

    Args:
        transitions: Probabilities [S, A, S]; a SciPy sparse matrix [S * A, S], whose row
            s * A + a is action a in state s; or a list of A arrays [S, S], sparse or dense.
        rewards: [S, A], the maximizer's. The mover's worst, -inf or inf, makes an action illegal.
        discount: In [0, 1].
        maximizer: Mask [S]. Default: an MDP.
        legal: Mask [S, A]. The entries of illegal actions are ignored.
        terminal: Mask [S]. The entries of terminal states are ignored.
        initial: Probabilities [S] of starting in each state. Default: any live state. A dead end,
            a live state with no legal action, is refused unless every start can avoid it. Then
            the actions that risk it are illegal.
    """

    discount: float
    _reads_only_its_fields = True  # so `freeze` has nothing to do

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        discount: float,
        maximizer: Any = None,
        legal: Any = None,
        terminal: Any = None,
        *,
        initial: Any = None,
    ) -> None:
        visible = is_concrete((transitions, rewards, maximizer, legal, terminal))
        xp: Any = np if visible else jnp
        rewards = xp.asarray(rewards)
        if rewards.ndim != 2 or 0 in rewards.shape:
            raise ValueError(f"rewards must be [states, actions], not {list(rewards.shape)}.")
        states, actions = rewards.shape
        maximizer = _mask(xp, "maximizer", maximizer, True, (states,))
        legal = _mask(xp, "legal", legal, True, (states, actions))
        terminal = _mask(xp, "terminal", terminal, False, (states,))
        legal = legal & (rewards != xp.where(maximizer, -np.inf, np.inf)[:, None])
        initial = ~terminal if initial is None else initial
        initial = (np if is_concrete(initial) else jnp).asarray(initial, float)
        if initial.shape != (states,) or (is_concrete(initial) and initial.min() < 0):
            raise ValueError(f"initial must be {states} probabilities.")
        rows = _action_major(transitions, states, actions)
        if visible:
            parts = transitions if isinstance(transitions, list | tuple) else ()
            arrays = (x for x in (rows, rewards, *parts) if hasattr(x, "dtype"))
            inexact = [x.dtype for x in arrays if x.dtype.kind == "f"]
            precision = max(np.finfo(dtype).eps for dtype in [float, *inexact]) / 2
            given = Table.checked(
                rows, rewards.T, legal.T, maximizer, terminal, float(precision), dead_ends=True
            )
            table, rows, rewards = _playable(given, initial), given.transitions, given.rewards.T
            vars(self)["_cache"] = given, table
            if table.doomed is not None:
                legal = legal & (table.legal & ~table.doomed).T
        if sparse.issparse(rows):
            starts, successors, chances = rows.indptr, rows.indices, rows.data
        else:
            starts = np.arange(states * actions + 1) * states
            successors, chances = np.tile(np.arange(states), states * actions), rows.ravel()
        branching = max(1, int(np.diff(starts).max()))
        vars(self).update(
            discount=discount,
            num_actions=actions,
            starts=jnp.asarray(starts, jnp.int32),
            successors=jnp.asarray(np.pad(successors, (0, 1)), jnp.int32),
            chances=jnp.pad(jnp.asarray(chances, float), (0, 1)),
            branching=branching,
            rewards=jnp.asarray(rewards, float),
            masks=(jnp.asarray(maximizer), jnp.asarray(legal), jnp.asarray(terminal)),
            initial=jnp.asarray(initial),
        )

    def __getattr__(self, name: str) -> Any:  # declares the attributes set above to type checkers
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"TabularGame({self.num_states} states, {self.num_actions} actions)"

    @property
    def num_states(self) -> int:
        return len(self.rewards)

    def table(self) -> Table:
        """The game on the host, with every digit that it was given with."""
        return self._tables()[1]

    def _tables(self) -> tuple[Table, Table]:
        """The table as it was given, and without its dead ends."""
        if "_cache" in vars(self):
            return self._cache
        maximizer, legal, terminal = map(np.asarray, self.masks)
        parts = (np.asarray(self.chances)[:-1], np.asarray(self.successors)[:-1], self.starts)
        rows = sparse.csr_array(parts, shape=(legal.size, self.num_states))
        precision = float(np.finfo(self.rewards.dtype).eps) / 2
        rewards = np.asarray(self.rewards).T
        given = Table.checked(
            rows, rewards, legal.T, maximizer, terminal, precision, dead_ends=True
        )
        return given, _playable(given, self.initial)

    def replace(self, **fields: Any) -> Self:
        """A copy with some of the constructor's arguments changed."""
        if fields.keys() <= {"discount"}:  # also works under `jit`
            copy = object.__new__(type(self))
            discount = fields.get("discount", self.discount)
            discount = as_number(discount)
            vars(copy).update(vars(self), discount=discount)
            copy._validate()
            return copy
        given = _arguments(self._tables()[0]) | {"discount": self.discount, "initial": self.initial}
        return type(self)(**given | fields)

    @classmethod
    def of(cls, table: Table, discount: float) -> Self:
        return cls(**_arguments(table), discount=discount)

    def _row(self, state: Array, action: Array) -> tuple[Array, Array]:
        row = action * self.num_states + state
        return self.starts[row], self.starts[row + 1]

    @Choice
    def noise(self, state: Array, action: Array) -> Array:
        start, stop = self._row(state, action)
        entries = start + jnp.arange(self.branching)
        chances = jnp.where(entries < stop, self.chances.at[entries].get(mode="clip"), 0)
        return jnp.where(stop > start, chances, entries == start)

    def step(self, state: Array, action: Array, noise: Array) -> tuple[Array, Array]:
        start, stop = self._row(state, action)
        after = jnp.where(stop > start, self.successors[start + noise], state)
        known = (state >= 0) & (state < self.num_states)
        return after, jnp.where(known, self.rewards[state, action], jnp.nan)

    def maximizer(self, state: Array) -> Array:
        return self.masks[0][state]

    def legal(self, state: Array) -> Array:
        return self.masks[1][state]

    def terminal(self, state: Array) -> Array:
        return self.masks[2][state] & (state >= 0) & (state < self.num_states)

    def sample_state(self, key: Array) -> Array:
        return jax.random.randint(key, (), 0, self.num_states, jnp.int32)

    def initial_state(self, key: Array) -> Array:
        return jax.random.choice(key, self.num_states, p=self.initial).astype(jnp.int32)


def _playable(table: Table, initial: Any) -> Table:
    starts = np.asarray(initial) > 0 if is_concrete(initial) else ~table.terminal
    fix = "pass `initial=` with no weight on it or on the states that cannot avoid it"
    return avoid_dead_ends(table, starts, fix)


def _arguments(table: Table) -> dict[str, Any]:
    actions, size = table.legal.shape
    return {
        "transitions": [table.transitions[a * size : (a + 1) * size] for a in range(actions)],
        "rewards": table.rewards.T,
        "maximizer": table.maximizer,
        "legal": table.legal.T,
        "terminal": table.terminal,
    }


def _mask(xp: Any, name: str, given: Any, default: bool, shape: tuple[int, ...]) -> Any:
    mask = xp.full(shape, default) if given is None else xp.asarray(given)
    if mask.shape != shape or (xp is np and not np.isin(mask, (0, 1)).all()):
        raise ValueError(f"{name} must be a mask of shape {list(shape)}, not {given!r}.")
    return mask.astype(bool)


def _action_major(transitions: Any, states: int, actions: int) -> Any:
    """Rows [A * S, S]: sparse, or dense if the numbers are traced."""
    listed = isinstance(transitions, list | tuple)
    if listed and any(map(sparse.issparse, transitions)):
        if [matrix.shape for matrix in transitions] != [(states, states)] * actions:
            raise ValueError(f"transitions must be {actions} matrices of [{states}, {states}].")
        return sparse.csr_array(sparse.vstack(list(map(sparse.csr_array, transitions))))
    if listed and [getattr(x, "shape", None) for x in transitions] == [(states, states)] * actions:
        transitions = _by_state(transitions)
    if not sparse.issparse(transitions):
        transitions = (np if is_concrete(transitions) else jnp).asarray(transitions)
    shapes = [(states, actions, states), (states * actions, states)]
    if transitions.shape not in shapes[: 1 + sparse.issparse(transitions)]:
        raise ValueError(
            f"transitions has shape {list(transitions.shape)}; with rewards [{states}, {actions}] "
            f"it must be {list(shapes[0])}, or sparse {list(shapes[1])}."
        )
    rows = transitions.reshape(shapes[1])
    order = np.arange(states * actions).reshape(states, actions).T.ravel()
    return (sparse.csr_array(rows) if is_concrete(rows) else rows)[order]


def _by_state(matrices: Any) -> Any:
    """Probabilities [S, A, S] from A dense arrays [S, S], unless they may be S arrays [A, S]."""
    visible = is_concrete(matrices)
    stacked = (np if visible else jnp).asarray(matrices)
    swapped = stacked.swapaxes(0, 1)
    agree = visible and np.array_equal(stacked, swapped, equal_nan=True)
    if stacked.shape == swapped.shape and len(stacked) > 1 and not agree:
        raise ValueError(
            f"transitions is a list of {len(stacked)} arrays, and there are as many states as "
            "actions. If it has one for each action, pass np.stack(transitions, axis=1); if one "
            "for each state, pass np.stack(transitions)."
        )
    return swapped
