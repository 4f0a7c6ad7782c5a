"""Refit a model to the current value, by gradient descent on a mix of losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import backup, batch, losses, rules
from .core import State, flatten
from .data import Transitions
from .models import Draws, Model
from .seeds import Seed
from .train import descend


def at_next_states(function: Callable[[State], Array], data: Transitions) -> Array:
    """The function [N, ...] of the real next states; 0 after an ending."""
    values = batch.map_states(function, data.next_state, data.action.shape)
    return backup.select(data.ended, jnp.zeros_like(values), values)


def refit(
    key: Array, model: Any, value: Any, data: Transitions, weights: losses.Loss, settings: Model
) -> Any:
    """The fitted `model`, trained further. `value` maps one state to its value."""
    observed = at_next_states(value, data)
    # A constant value has nothing to teach, and scaling it up would teach rounding noise.
    spread = observed.std()
    unit = jnp.where(spread > 1e-6 * abs(observed.mean()), 1 / jnp.maximum(spread, 1e-30), 0)
    known = {"values": observed, "counted": model.counted(data)}

    def features(state: State) -> Array:
        return jnp.where(rules.terminal(model, state), 0, rules.features(model, state))

    if weights.vaml:
        known["features"] = at_next_states(features, data)
    if weights.vagram:
        slope = jax.grad(lambda flat: value(rules.unflatten(model, flat)))
        known["gradients"] = unit * jax.vmap(lambda x: slope(flatten(x)))(data.next_state)

    def loss(params: Any, rows: Array, seed: Seed) -> Any:
        guess, (part, real) = model.replace(params=params), batch.take((data, known), rows)
        seeds, terms = seed.child(jnp.arange(len(rows))), {}

        def kept(x: Array) -> Array:
            return backup.select(real["counted"], x, jnp.zeros_like(x))

        if weights.itervaml or weights.uncorrected:
            draws = guess.draw(seeds, value, part, settings.samples)
            gaps, zeros = unit * kept(_gaps(draws, real["values"])), 0 * real["values"]
        if weights.itervaml:
            terms["itervaml"] = losses.itervaml_loss(gaps, zeros)
        if weights.uncorrected:
            # A sample's square should carry its likelihood ratio once, not twice.
            excess = 0 if draws.ratios is None else (gaps**2 * (1 - 1 / draws.ratios)).mean()
            terms["uncorrected"] = losses.uncorrected_loss(gaps, zeros) - excess / gaps.shape[1]
        if weights.vaml:
            gaps = _gaps(guess.draw(seeds, features, part, settings.samples), real["features"])
            terms["vaml"] = losses.vaml_loss(kept(gaps), 0 * real["features"])
        if weights.vagram:
            mean, after = guess.moments(part)[0], jax.vmap(flatten)(part.next_state)
            terms["vagram"] = losses.vagram_loss(mean, after, kept(real["gradients"]))
        if weights.likelihood:
            terms["likelihood"] = losses.likelihood_loss(kept(guess.log_probability(part)))
        return sum(getattr(weights, name) * term for name, term in terms.items())

    return model.replace(params=descend(key, loss, model.params, len(observed), settings))


def _gaps(draws: Draws, observed: Array) -> Array:
    """The draws less what was observed, with any likelihood ratios folded in."""
    gaps = draws.values - (observed if draws.values.ndim == observed.ndim else observed[:, None])
    if draws.ratios is None:
        return gaps
    return gaps * draws.ratios.reshape(*gaps.shape[:2], *[1] * (gaps.ndim - 2))
