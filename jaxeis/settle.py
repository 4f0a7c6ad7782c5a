"""Values from a finished tree that are fit to be regression targets.

The values are backed up once more, from the leaves, and differentiably. There are three ways:

- The mean return is the default. Exploration biases it, but noise in the leaves does not, as each
  leaf's weight is fixed before its value is seen.
- Flat leaves have no noise to climb on, and no knowledge to keep. So a node's own estimate is
  dropped, and its best well-tried action is backed up, if that was not the luck of a few draws.
- With exact leaves, the best well-tried action is weighed against the node's own estimate.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from . import backup
from .chance import Sums
from .core import Game, State
from .seeds import Seed
from .tree import (
    EXIT,
    PRIOR,
    PROVEN,
    VISITS,
    Facts,
    Grower,
    Shape,
    Tree,
    proven_losses,
    read,
    store,
    unpack,
)

WHOLE = 1 - 1e-5  # the share of outcomes that counts as all of them
# Qs as noisy as the mean of this many draws get half their max, and half their mean. The root needs
# fewer, as no other max builds on its bias, and its mean includes the most exploration.
DRAWS, ROOT_DRAWS = 6, 2


class Settled(NamedTuple):
    """Backed-up values at B nodes.

    Attributes:
        q: [A, B]. An untried action's is the value function's estimate of the node.
        value: [B].
        trusted: [A, B], the well-tried actions.
        returns, variance: [B], as in `_Edges`.
    """

    q: Array
    value: Array
    trusted: Array
    returns: Array
    variance: Array


class _Edges(NamedTuple):
    """What is known of each action, [A, B]."""

    q: Array
    seen: Array  # the share of its outcomes that the tree holds
    returns: Array  # how many equally weighted ones its Q is worth: the effective sample size
    variance: Array  # of its Q over the draws, where one draw has 1


def settle(
    shape: Shape, seeds: Seed, game: Game, guide: Any, states: State, tree: Tree, proven: Array
) -> Settled:
    """The roots' values, from a finished tree. `proven` [B] says which are known exactly."""
    raw, reward, weight = _outcomes(shape, seeds, game, guide, states, tree)
    roots, slots = jnp.arange(raw.shape[1], dtype=jnp.int32), shape.branches.count
    flatness = tree.flatness()
    if tree.outcomes is not None and not (shape.branches.exact or shape.exact_leaves):
        weight = jnp.where(flatness[None] > 0, weight, tree.outcomes.visits)  # the mean return

    def value(index: Any, sums: Array, at_root: bool = False) -> Settled:
        (edges, facts), own = unpack(tree.rows[index]), raw[index]
        known = _edges(shape, game, sums[index].T, edges[VISITS], flatness)
        trusted, most = _well_tried(game, edges, facts, known.seen, slots > 1)
        best = jnp.where(trusted.any(0), backup.best_value(known.q, trusted, facts.sign > 0), own)
        returns = known.returns.sum(0)
        if shape.exact_leaves:
            trust = _trust(shape, edges, known.seen, trusted, most, facts.sign * (best - own))
            trust, rest = jnp.where(at_root or shape.expansions > 1, 1, trust), own
        else:
            # One simulation should give one step of look-ahead, so the root drops its estimate.
            kept = jnp.where(returns > 0, (1 - flatness) * (shape.plain or not at_root), 1)
            rest = (kept * own + (known.returns * known.q).sum(0)) / (kept + returns)
            luck = jnp.where(trusted, known.variance, 0).max(0)
            trust = flatness / (1 + ((ROOT_DRAWS if at_root else DRAWS) * luck) ** 2)
        trust = jnp.where(proven if at_root else facts.next == PROVEN, 1, trust)
        variance = (known.returns**2 * known.variance).sum(0) / jnp.maximum(returns, 1) ** 2
        q = jnp.where(edges[VISITS] > 0, known.q, own[None])
        return Settled(q, trust * best + (1 - trust) * rest, trusted, 1 + returns, variance)

    def pass_up(sums: Array, index: Array) -> tuple[Array, None]:
        child, facts = value(index, sums), unpack(tree.rows[index])[1]
        parts = [backup.one_step(reward[index], game.discount, child.value)]
        if slots > 1:
            ended, square = facts.next == PROVEN, weight[index] ** 2
            parts = [*Sums.of(weight[index], reward[index], child.value, ended, child.returns > 1)]
            parts += [square, square * ~ended / child.returns, square * child.variance]
        at = sums.at[facts.parent, roots, facts.entry // slots]
        options: Any = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}
        return at.add(jnp.stack(parts, 1), **options), None

    sums = jnp.zeros((*raw.shape, game.num_actions, terms(shape)))
    sums = jax.lax.scan(pass_up, sums, jnp.arange(shape.nodes - 1, 0, -1, dtype=jnp.int32))[0]
    return value(0, sums, at_root=True)


def terms(shape: Shape) -> int:
    """How many sums `settle` keeps for each edge."""
    return 1 if shape.branches.count == 1 else len(Sums._fields) + 3


def _edges(shape: Shape, game: Game, sums: Array, visits: Array, flatness: Array) -> _Edges:
    """From the sums [terms, A, B] over each action's outcomes."""
    if shape.branches.count == 1:
        return _Edges(sums[0], 1.0 * (visits > 0), visits, jnp.zeros_like(visits))
    outcomes = Sums(*sums[:-3])
    seen = outcomes.chance
    squares, per_return, below = sums[-3:] / jnp.where(seen > 0, seen, 1)[None] ** 2
    # Weighing by visits instead would count a likely outcome's leaf again for each visit to a rare
    # one, and those visits come when that leaf is high.
    returns = visits / jnp.maximum(visits * per_return, 1)
    variance = squares * (1 - seen * shape.branches.exact) + game.discount**2 * below
    return _Edges(outcomes.q(game.discount, flatness[None]), seen, returns, variance)


def _well_tried(
    game: Game, edges: Array, facts: Facts, seen: Array, sampled: bool
) -> tuple[Array, Array]:
    """The actions [A, B] whose Q may compete for the best, and the most visits [B] of any.

    `seen` [A, B] is the share of each action's outcomes that the tree holds.
    """
    visits, whole = edges[VISITS], seen > WHOLE
    most = jnp.where(proven_losses(game, edges, facts), 0, visits).max(0)
    often = 2 * visits * (1 + whole) >= most[None]
    return (visits > 0) & (often | (whole if sampled else edges[EXIT] < 0)), most


def _trust(
    shape: Shape, edges: Array, seen: Array, trusted: Array, most: Array, gain: Array
) -> Array:
    """The weight [B] of a node's best Q against its own estimate, which it exceeds by `gain`.

    With little tried below it, the estimate is the better guess: above all when it is the
    higher, since an untried action may earn it. Unseen outcomes count against Q too.
    """
    exact = shape.branches.exact
    tried = (edges[PRIOR] * (seen if exact else seen > 0)).sum(0)
    trust = jnp.where(gain < 0, tried**6, tried**2)
    if shape.branches.count == 1:
        return trust
    whole = ((seen > WHOLE) | ~trusted).all(0)
    return trust * jnp.where(whole, 1, most / (most + (16 if exact else 8)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _outcomes(shape: Shape, seeds: Seed, game: Game, guide: Any, states: State, tree: Tree) -> Any:
    """Each node's estimate, reward and chance, [N, B]."""
    facts = unpack(tree.rows)[1]
    return facts.raw, facts.reward, facts.weight


@_outcomes.defjvp
def _replayed(shape: Shape, primals: Any, tangents: Any) -> Any:
    """The tree grew in loops with no derivative, so replay its transitions to get one."""
    seeds, *inputs, tree = primals

    def replay(game: Game, guide: Any, roots: State) -> Any:
        grower = Grower(None, shape, seeds, game, guide)

        def again(states: State, index: Array) -> Any:
            used = unpack(tree.rows[index])[1].parent >= 0
            source = jnp.where(used, index, 1)  # node 1 always exists, and is a legal move
            facts = unpack(read(tree.rows, source))[1]
            before = grower.state(states, facts.parent)
            after = grower.transition(before, facts.parent, facts.entry)
            live = backup.select(after.ended, before, after.state)
            value = jnp.where(after.ended, 0, jax.vmap(guide)(live)[0])
            return store(states, index, live), (value, after.reward, after.weight + 0 * value)

        indices = jnp.arange(1, shape.nodes, dtype=jnp.int32)
        rest = jax.lax.scan(again, store(tree.states, 0, roots), indices)[1]
        value = jax.vmap(guide)(roots)[0][None]
        return tuple(map(jnp.concatenate, zip((value, 0 * value, 0 * value), rest, strict=True)))

    return _outcomes(shape, *primals), jax.jvp(replay, tuple(inputs), tuple(tangents[1:4]))[1]
