"""Enumerate the reachable states of a game with deterministic or `Choice` noise."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from . import batch, rules
from .backup import Branches
from .core import Game, State
from .graph import avoid_dead_ends
from .progress import counted
from .seeds import Seed, mix
from .table import Table

MAX_DEPTH = 10_000  # moves from the start; each costs a round trip to the device

Idle = tuple[int, ...]  # the leaves of a state that do not tell it from others


class TooLarge(ValueError):
    """The game has more states than the limit allows."""


def fingerprint(state: State, idle: Idle = ()) -> Array:
    """Two uint32 that identify a state. Among 2 million states, a clash has odds of 1e-7."""
    words, leaves = [], [x for k, x in enumerate(jax.tree.leaves(state)) if k not in idle]
    for leaf in map(jnp.ravel, leaves or [jnp.uint32(0)]):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        elif jnp.issubdtype(leaf.dtype, jnp.floating):
            leaf = jnp.where(leaf == 0, 0, leaf).astype(float)  # -0.0 is 0.0
        narrow = leaf.dtype.itemsize < 4
        words.append((leaf.astype(jnp.uint32) if narrow else leaf.view(jnp.uint32)).ravel())
    word = jnp.concatenate(words)
    salt = Seed(jnp.uint32(1), jnp.uint32(2)).child(jnp.arange(len(word)))
    halves = mix(mix(word + salt.low) ^ salt.high), mix(mix(word ^ salt.high) + salt.low)
    return jnp.stack([half.sum(dtype=jnp.uint32) for half in halves])


@functools.partial(jax.jit, static_argnums=1)
def _fingerprints(states: State, idle: Idle) -> Array:
    return jax.vmap(lambda state: fingerprint(state, idle))(states)


def find(prints: Array, state: State, idle: Idle = ()) -> tuple[Array, Array]:
    """The row of a state among sorted fingerprints [S, 2], and whether it is there."""
    wanted = fingerprint(state, idle)

    def halve(row: Array, step: Any) -> tuple[Array, None]:
        ahead = jnp.minimum(row + step, len(prints) - 1)
        high, low = prints[ahead]
        before = (high < wanted[0]) | ((high == wanted[0]) & (low <= wanted[1]))
        return jnp.where(before, ahead, row), None

    steps = 2 ** np.arange(len(prints).bit_length(), dtype=np.int32)[::-1]
    row = jax.lax.scan(halve, jnp.int32(0), steps)[0]
    return row, (prints[row] == wanted).all()


def _joined(prints: Any) -> np.ndarray:
    prints = np.asarray(prints).astype(np.uint64)
    return prints[..., 0] << np.uint64(32) | prints[..., 1]


class Reached(NamedTuple):
    """A game's table, its states [S] in order of fingerprint, and those fingerprints [S, 2]."""

    table: Table
    states: State
    prints: Any  # None where states are indices
    transitions: int
    idle: Idle = ()


@functools.partial(jax.jit, static_argnums=(2, 3))
def _expand(game: Game, states: State, outcomes: int, idle: Idle) -> Any:
    def branch(state: State, action: Array, outcome: Array) -> Any:
        after = Branches(outcomes, True).follow(game, state, action, outcome)
        return after.state, fingerprint(after.state, idle), after.reward, after.weight

    def one(state: State) -> Any:
        every = jax.vmap(jax.vmap(branch, (None, None, 0)), (None, 0, None))
        actions, each = (jnp.arange(n, dtype=jnp.int32) for n in (game.num_actions, outcomes))
        view = rules.legal(game, state), rules.maximizer(game, state), rules.terminal(game, state)
        return every(state, actions, each), view

    return jax.vmap(one)(states)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw_starts(game: Game, index: int, count: int, idle: Idle) -> Any:
    key = Seed(jnp.uint32(0), jnp.uint32(0)).child(index).key()
    states = batch.concatenate([rules.sample(key, game, count, x) for x in (False, True)], jnp)
    return states, _fingerprints(states, idle)


def sampled_starts(game: Game, limit: int, idle: Idle = ()) -> State:
    """The distinct states that the game samples: drawn until doubling the draws finds no more,
    or finds only the far tail of a distribution that has no end."""
    count = min(2**14, batch.lanes(rules.state_size(game)))
    states, prints = jax.device_get(_draw_starts(game, 0, count, idle))
    prints, drawn, known = _joined(prints), 1, 0
    while True:
        prints, first = np.unique(prints, return_index=True)
        states = batch.take(states, first)
        _refuse_above(limit, len(prints))
        if len(prints) == known or drawn * count > max(2**21, 256 * len(prints)):
            return states
        more = [jax.device_get(_draw_starts(game, drawn + k, count, idle)) for k in range(drawn)]
        known, drawn = len(prints), 2 * drawn
        states = batch.concatenate([states, *(part[0] for part in more)])
        prints = np.concatenate([prints, *(_joined(part[1]) for part in more)])


def _refuse_above(limit: int, count: int) -> None:
    if count > limit:
        raise TooLarge(
            f"The game has more than max_states={limit:,} states. Raise it, or use solve."
        )


def enumerate_states(game: Game, limit: int, starts: State = None, idle: Idle = ()) -> Reached:
    """Breadth-first search from `starts`, or from the states that the game samples."""
    outcomes = rules.num_outcomes(game)
    if outcomes is None:
        raise TypeError(
            f"{type(game).__name__}.noise is {game.noise}, which has endless outcomes. An exact "
            "solution needs None or Choice(...); use discretize or solve otherwise."
        )
    if starts is None:
        starts = sampled_starts(game, limit, idle)
    else:
        starts, shape = batch.as_states(game, starts)
        starts = jax.device_get(batch.reshape(starts, len(shape), (math.prod(shape),)))
    known, first = np.unique(_joined(_fingerprints(starts, idle)), return_index=True)
    frontier, frontier_prints = batch.take(starts, first), known
    fan = game.num_actions * outcomes
    block = max(1, min(1024, 2**19 // (fan * rules.state_size(game))))
    levels: list[Any] = []
    rows = []
    for _ in counted(MAX_DEPTH + 1, "moves explored"):
        levels.append((frontier, frontier_prints))
        found, unchecked = [], 0
        for start in range(0, len(frontier_prints), block):
            row, fresh = _visit(game, frontier, start, block, outcomes, known, idle)
            rows.append(row)
            found.append(fresh)
            unchecked += len(fresh[1])
            if unchecked > limit:  # give up within a level, which may be vast
                found, unchecked = [_distinct(found)], 0
                _refuse_above(limit, len(known) + len(found[0][1]))
        frontier, frontier_prints = _distinct(found)
        known = np.insert(known, np.searchsorted(known, frontier_prints), frontier_prints)
        _refuse_above(limit, len(known))
        if not len(frontier_prints):
            break
    else:
        raise TooLarge(f"The game has states more than {MAX_DEPTH:,} moves from its starts.")
    states, prints = batch.concatenate(levels)
    order = prints.argsort()
    states = batch.take(states, order)
    table = _tabulate(states, known, *batch.take(batch.concatenate(rows), order))
    table = _playable(table, states, order < len(first))
    halves = np.stack([known >> np.uint64(32), known], 1).astype(np.uint32)
    return Reached(table, states, halves, len(known) * fan, idle)


def _playable(table: Table, states: State, starts: np.ndarray) -> Table:
    """The table without its dead ends, which no start in the mask [S] may be forced into."""
    # A sampler often covers a whole range, dead ends included, so those starts are excused.
    with_moves = starts & table.legal.any(0)
    fix, name = (
        "start elsewhere, by the samplers or `starts=`",
        functools.partial(rules.show_state, states),
    )
    return avoid_dead_ends(table, with_moves if with_moves.any() else starts, fix, name)


def _distinct(found: list[Any]) -> tuple[State, np.ndarray]:
    states, prints = batch.concatenate(found)
    prints, first = np.unique(prints, return_index=True)
    return batch.take(states, first), prints


def _visit(
    game: Game,
    frontier: State,
    start: int,
    block: int,
    outcomes: int,
    known: np.ndarray,
    idle: Idle,
) -> tuple[Any, Any]:
    """One block's rows of the table, and its unknown successors with their fingerprints."""
    part = batch.take(frontier, slice(start, start + block))
    expanded = batch.map_on_host(lambda states: _expand(game, states, outcomes, idle), part, block)
    (after, prints, rewards, weights), (legal, maximizer, terminal) = expanded
    prints = _joined(prints)
    weights = np.where((legal & ~terminal[:, None])[..., None], weights, 0)
    possible = np.flatnonzero(weights > 0)
    distinct, first = np.unique(prints.ravel()[possible], return_index=True)
    new = known[np.searchsorted(known, distinct) % len(known)] != distinct
    after = batch.take(batch.reshape(after, 3, (prints.size,)), possible[first[new]])
    return (prints, rewards, weights, legal, maximizer, terminal), (after, distinct[new])


def _tabulate(states: State, known: np.ndarray, *rows: np.ndarray) -> Table:
    prints, rewards, weights = (x.swapaxes(0, 1).reshape(-1, x.shape[2]) for x in rows[:3])
    legal, maximizer, terminal = rows[3:]
    possible = weights != 0
    starts = np.concatenate([[0], np.cumsum(possible.sum(1))])
    wanted = prints[possible]
    order, columns = wanted.argsort(), np.empty(len(wanted), np.int64)
    columns[order] = np.searchsorted(known, wanted[order])  # sorted queries stay in the cache
    matrix = sparse.csr_array((weights[possible], columns, starts), (len(prints), len(known)))
    paid = np.where(possible, rewards, 0).astype(float)
    total = np.maximum(weights.sum(1, dtype=float), 1e-30)
    with np.errstate(invalid="ignore"):  # `checked` names the state of an infinite reward
        mean = (paid * weights).sum(1) / total
        # Each reward was rounded, and so was its probability, which acts on their spread.
        stakes = ((abs(paid) + abs(paid - mean[:, None])) * weights).sum(1) / total
    precision = float(np.finfo(rewards.dtype).eps) / 2
    name = functools.partial(rules.show_state, states)
    table = Table.checked(
        matrix, mean, legal.T, maximizer, terminal, precision, name, dead_ends=True
    )
    return dataclasses.replace(table, stakes=stakes.reshape(table.legal.shape))
