"""Bellman residuals at a block of states, and where their successors go."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import backup, batch, rules
from .core import Game, State
from .functions import Value, policy_chances
from .quadrature import Quadrature, exact_outcomes
from .seeds import Seed
from .walk import look

RUN = 8  # draws are made in runs of this many, so that any number of them compiles once
MAX_AXES = 16  # more features than this are projected, which roughly keeps their distances


class Frame(NamedTuple):
    """The centre and the scale [D] of the features of the usual states."""

    centre: Any
    scale: Any

    def place(self, features: Any) -> Any:
        """Features [..., D] as at most MAX_AXES standardised coordinates."""
        lead = (None,) * (features.ndim - 1)
        x, size = (features - self.centre[lead]) / self.scale[lead], features.shape[-1]
        if size <= MAX_AXES:
            return x
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (size, MAX_AXES))
        return x @ (signs / size**0.5).astype(x.dtype)


class Probes(NamedTuple):
    """B states, each with one run of the draws of a lattice that takes `runs` runs in all.

    A successor whose place is farther out than `radius` is a stray.
    """

    states: State
    seeds: Seed
    run: Any
    radius: Any


class Setting(NamedTuple):
    """`decay` is 1 - discount, and `runs` make a lattice. Unless it `asks` the policy, the chances
    that are measured are 0."""

    frame: Frame
    decay: Any
    runs: Any
    asks: Any


class Edges(NamedTuple):
    """M successors of each action: weights, endings and sides [B, A, M]; places [B, A, M, E]."""

    weights: Any
    ended: Any
    sides: Any
    places: Any


class Measured(NamedTuple):
    """At B states with A actions.

    Attributes:
        residuals: [B, A], this run's share of Q - V.
        legal, chances: [B, A]; the chances are the policy's.
        value, maximizer: [B].
        stray_weights: [B, A], the weight of the strays.
        farthest, distance: [B], the live successor whose place is farthest out, and how far.
    """

    residuals: Any
    legal: Any
    chances: Any
    value: Any
    maximizer: Any
    edges: Any
    stray_weights: Any
    farthest: State
    distance: Any


def run_length(game: Game) -> int:
    """The draws for each action in one run."""
    return exact_outcomes(game) or RUN


def measure(game: Game, value: Value, policy: Any, setting: Setting, at: Probes) -> Measured:
    """In blocks of bounded memory."""
    widest = max(rules.state_size(game), batch.footprint(value.one, rules.state_spec(game)))
    block = batch.lanes(widest * game.num_actions * run_length(game))
    return batch.map_blocks(
        _measure_block, at, at.run.shape, block, None, (game, value, policy, setting)
    )


def _measure_block(
    _positions: Array, at: Probes, game: Game, value: Value, policy: Any, setting: Setting
) -> Measured:
    """Arrays are [M, A, B], as the last axis vectorises best."""
    rule, count = Quadrature.of(game, RUN * setting.runs), len(at.run)
    indices = jnp.arange(run_length(game), dtype=jnp.int32).reshape(-1, 1, 1)
    actions = jnp.arange(game.num_actions, dtype=jnp.int32).reshape(1, -1, 1)
    states, seeds, run = batch.take((at.states, at.seeds, at.run), (None, None))
    shape = indices.size, actions.size, count
    indices = indices if rule.exact else indices * setting.runs + run
    draws = batch.broadcast_map(functools.partial(rule.draw, game), 3, seeds, indices)

    def branch(state: State, action: Array, draw: Any) -> Any:
        after = rule.follow(game, state, backup.safe_action(game, state, action), draw)
        return backup.live_state(game, state, after), after.reward, after.ended, after.weight

    def view(state: State) -> tuple[Array, Array, Array]:
        _, features, side = look(game, state)
        return value.one(state), setting.frame.place(features), side

    found = batch.broadcast_map(branch, 3, states, actions, jax.lax.optimization_barrier(draws))
    after, rewards, ended, weights = jax.tree.map(
        lambda x: jnp.broadcast_to(x, shape + x.shape[3:]), found
    )
    after = batch.reshape(after, 3, (-1,))
    # The states follow their successors in one batch, so that the value is compiled once.
    viewed = jax.vmap(view)(batch.concatenate([after, at.states], jnp))
    later, places, sides = batch.reshape(batch.take(viewed, slice(-count)), 1, shape)
    own, later = viewed[0][-count:], jnp.where(ended, 0, later)
    # In this order, rounding is relative to the change in value, and not to the value.
    gains = rewards + (later - own[None, None]) - setting.decay * later
    residuals = batch.fold(jnp.add, weights * gains)

    far = batch.fold(jnp.maximum, abs(jnp.moveaxis(places, -1, 0)))
    far = jnp.where(ended | ~(weights > 0) | ~jnp.isfinite(far), 0, far)
    strays = batch.fold(jnp.add, jnp.where(far > at.radius[None, None], weights, 0))
    distance = batch.fold(jnp.maximum, batch.fold(jnp.maximum, far))
    rows = jnp.arange(far.size, dtype=jnp.int32).reshape(shape)
    rows = jnp.where(far < distance[None, None], rows[:1, :1], rows)  # `argmax` is far slower
    farthest = batch.take(after, batch.fold(jnp.maximum, batch.fold(jnp.maximum, rows)))

    legal, maximizer = jax.vmap(lambda x: (rules.legal(game, x), rules.maximizer(game, x)))(
        at.states
    )
    chances = jax.lax.cond(
        setting.asks,
        jax.vmap(functools.partial(policy_chances, game, policy)),
        lambda _: jnp.zeros(legal.shape),
        at.states,
    )
    edges = Edges(*(jnp.swapaxes(x, 0, 2) for x in (weights, ended, sides, places)))
    return Measured(
        residuals.T, legal, chances, own, maximizer, edges, strays.T, farthest, distance
    )


measure_on_host = batch.brief(measure)
