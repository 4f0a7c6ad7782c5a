"""Losses for learning a model. Each is a plain function, for use in any training loop."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array


def _residuals(predicted: Any, observed: Any) -> Array:
    """Samples [N, m, ...] less what was observed [N, ...]."""
    predicted, observed = jnp.asarray(predicted, float), jnp.asarray(observed, float)
    if predicted.shape[:1] + predicted.shape[2:] != observed.shape or predicted.ndim < 2:
        raise ValueError(
            f"Expected [N, m, ...] at the model's samples and [N, ...] at the real next states, "
            f"not {list(predicted.shape)} and {list(observed.shape)}."
        )
    return predicted - observed[:, None]


def _squared_mean(predicted: Any, observed: Any) -> Array:
    """An unbiased estimate [N, ...] of the squared gap between expectation and observation."""
    if jnp.shape(jnp.asarray(predicted)) == jnp.shape(jnp.asarray(observed)):
        return (jnp.asarray(predicted, float) - jnp.asarray(observed, float)) ** 2
    residuals = _residuals(predicted, observed)
    if residuals.shape[1] < 2:
        raise ValueError(
            "An unbiased loss needs m >= 2 samples. Pass exact expectations without the sample "
            "axis, or use uncorrected_loss."
        )
    return residuals.mean(1) ** 2 - residuals.var(1, ddof=1) / residuals.shape[1]


def itervaml_loss(predicted: Any, observed: Any) -> Array:
    """The mean of (V(x') - E V(y))², estimated without bias (equation 11).

    Args:
        predicted: Values [N, m] at m independent model samples, or exact expectations [N].
        observed: Values [N] at the real next states.
    """
    return _squared_mean(predicted, observed).mean()


def uncorrected_loss(predicted: Any, observed: Any) -> Array:
    """The paper's virtual-sample loss, for [N, m] and [N].

    Its mean exceeds the true loss by Var(V) / m, so it teaches a model to be too certain.
    """
    return (_residuals(predicted, observed).mean(1) ** 2).mean()


def vaml_loss(predicted: Any, observed: Any) -> Array:
    """The original VAML for values linear in features φ: the mean of ‖φ(x') - E φ(y)‖².

    Args:
        predicted: Features [N, m, D] of independent model samples, or expectations [N, D].
        observed: Features [N, D] of the real next states.
    """
    return _squared_mean(predicted, observed).sum(-1).mean()


def vagram_loss(predicted: Any, observed: Any, gradients: Any) -> Array:
    """VaGraM (Voelcker et al. 2022): the mean of Σ_j (∂_j V(x') (y_j - x'_j))², each [N, D]."""
    gaps = jnp.asarray(predicted, float) - jnp.asarray(observed, float)
    return ((jnp.asarray(gradients, float) * gaps) ** 2).sum(-1).mean()


def likelihood_loss(log_probabilities: Any) -> Array:
    """The mean negative log-likelihood, from the model's [N] at the real next states."""
    return -jnp.asarray(log_probabilities, float).mean()


@dataclasses.dataclass(frozen=True)
class Loss:
    """Weights on the losses, for `IterVAML`. Values are first scaled to a variance of 1."""

    itervaml: float = 0.0
    uncorrected: float = 0.0
    vaml: float = 0.0
    vagram: float = 0.0
    likelihood: float = 0.0

    def __post_init__(self) -> None:
        weights = dataclasses.astuple(self)
        if not (min(weights) >= 0 and sum(weights) > 0):
            raise ValueError(f"{self} needs a positive weight, and no negative ones.")
