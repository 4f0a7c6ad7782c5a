"""Values from a finished tree that are fit to be regression targets.

The mean return through a node includes its exploration, which biases it. So the values are backed
up once more, from the leaves, along the well-tried actions alone. The result is differentiable.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from . import backup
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


class Settled(NamedTuple):
    """At B nodes: Q [A, B], the value [B], and the actions [A, B] that competed for it.

    An untried action's Q is the value function's estimate of the node.
    """

    q: Array
    value: Array
    trusted: Array


def settle(shape: Shape, seeds: Seed, game: Game, guide: Any, states: State, tree: Tree) -> Settled:
    """The roots' values, from a finished tree."""
    raw, reward, weight = _outcomes(shape, seeds, game, guide, states, tree)
    roots, slots = jnp.arange(raw.shape[1], dtype=jnp.int32), shape.branches.count
    sampled = slots > 1

    def value(index: Any, sums: Array) -> Settled:
        (edges, facts), sums, own = unpack(tree.rows[index]), sums[index].T, raw[index]
        tried = edges[VISITS] > 0
        q = sums[0] / jnp.where(tried, sums[1], 1) if sampled else sums[0]
        seen = sums[1] if sampled else 1.0 * tried
        trusted, most = _well_tried(game, edges, facts, seen, sampled)
        best = jnp.where(trusted.any(0), backup.best_value(q, trusted, facts.sign > 0), own)
        trust = _trust(shape, edges, seen, trusted, most, facts.sign * (best - own))
        trust = jnp.where((facts.next == PROVEN) | (index == 0) | (shape.expansions > 1), 1, trust)
        return Settled(jnp.where(tried, q, own[None]), trust * best + (1 - trust) * own, trusted)

    def pass_up(sums: Array, index: Array) -> tuple[Array, None]:
        returned = backup.one_step(reward[index], game.discount, value(index, sums).value)
        parts = [weight[index] * returned, weight[index]] if sampled else [returned]
        facts = unpack(tree.rows[index])[1]
        at = sums.at[facts.parent, roots, facts.entry // slots]
        options: Any = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}
        return at.add(jnp.stack(parts, 1), **options), None

    sums = jnp.zeros((*raw.shape, game.num_actions, 1 + sampled))
    sums = jax.lax.scan(pass_up, sums, jnp.arange(shape.nodes - 1, 0, -1, dtype=jnp.int32))[0]
    return value(0, sums)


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
