"""Bellman residuals at a block of states, and where their successors go."""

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
    that are measured are greedy."""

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
    frame, decay, runs, asks = setting
    rule = Quadrature.of(game, RUN * runs)
    actions = jnp.arange(game.num_actions, dtype=jnp.int32)

    def one(probe: Probes) -> Measured:
        state, own = probe.states, value.one(probe.states)
        indices = jnp.arange(run_length(game), dtype=jnp.int32)
        indices = indices if rule.exact else indices * runs + probe.run
        draws = jax.vmap(lambda index: rule.draw(game, probe.seeds, index))(indices)

        def branch(action: Array, draw: Any) -> Any:
            after = rule.follow(game, state, backup.safe_action(game, state, action), draw)
            live = backup.live_state(game, state, after)
            later = jnp.where(after.ended, 0, value.one(live))
            # In this order, rounding is relative to the change in value, and not to the value.
            gain = after.reward + (later - own) - decay * later
            side = ~rules.maximizer(game, live) & (rules.sides(game) == 2)
            place = frame.place(rules.features(game, live))
            return after.weight * gain, after.weight + 0 * own, after.ended, side, place, live

        every = jax.vmap(jax.vmap(branch, (0, None)), (None, 0))
        gains, weights, ended, sides, places, after = every(
            actions, jax.lax.optimization_barrier(draws)
        )
        legal, maximizer = rules.legal(game, state), rules.maximizer(game, state)
        residuals = batch.fold(jnp.add, gains)
        far = batch.fold(jnp.maximum, abs(jnp.moveaxis(places, -1, 0)))
        far = jnp.where(ended | ~(weights > 0) | ~jnp.isfinite(far), 0, far)
        strays = batch.fold(jnp.add, jnp.where(far > probe.radius, weights, 0))
        greedy = actions == backup.best_action(residuals, legal, maximizer)
        chances = jax.lax.cond(
            asks, lambda: policy_chances(game, policy, state), lambda: greedy.astype(float)
        )
        edges = Edges(*(jnp.swapaxes(x, 0, 1) for x in (weights, ended, sides, places)))
        top = far.ravel().argmax()
        farthest = batch.take(batch.reshape(after, 2, (far.size,)), top)
        return Measured(
            residuals, legal, chances, own, maximizer, edges, strays, farthest, far.ravel()[top]
        )

    return batch.map_states(one, at, at.run.shape)


measure_on_host = batch.brief(measure)
