"""Pictures of a solution. They need Matplotlib: the `plot` extra."""

from typing import Any

import jax
import numpy as np

from . import batch, rules
from .core import Game, Solution, overrides
from .explore import UniformStates, wander

_COLOURS = "#1f6fb2", "#d9730d"


def _figure(panels: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((4.4 * panels, 3.6), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def _seen(game: Game, count: int = 4096) -> tuple[Any, np.ndarray, np.ndarray]:
    """Live states to draw, their features and their movers."""
    key = jax.random.key(0)
    states = UniformStates(count).init(key, game).states
    if not overrides(game, "sample_state"):
        uniform: Any = np.zeros(game.num_actions)
        states = wander(key, game, states, lambda _: uniform, 1.0, np.arange(count) % 64)[0]
    view = batch.map_states(
        lambda x: (rules.features(game, x), rules.maximizer(game, x)), states, (count,)
    )
    return states, *jax.device_get(view)


def value_and_policy(solution: Solution, features: Any = None, axes: Any = None) -> Any:
    """The value and the action at the game's states, over one or two features; a `Figure`.

    Args:
        features: The index of a feature, or a pair. Default: the two that vary most finely.
        axes: Two Matplotlib axes to draw on.
    """
    axes = _figure(2)[1] if axes is None else axes
    states, x, maximizer = _seen(solution.value.game)
    if features is None:
        variety = np.array([len(np.unique(column)) for column in x.T])
        features = np.sort(np.argsort(-variety, kind="stable")[:2])
    features = np.atleast_1d(features)
    if len(features) not in (1, 2) or not np.isin(features, range(x.shape[1])).all():
        raise ValueError(f"features must be one or two of 0 to {x.shape[1] - 1}, not {features}.")
    x = x[:, features]
    for axis, name, y in zip(
        axes, ("value", "action"), (solution.value, solution.action), strict=True
    ):
        y = np.asarray(y(states))
        if len(features) == 2:
            dots = axis.scatter(*x.T, c=y, s=8, linewidths=0)
            axis.figure.colorbar(dots, ax=axis, label=name)
        else:
            for player, own, colour in zip(
                ("maximizer", "minimizer"), (maximizer, ~maximizer), _COLOURS, strict=True
            ):
                axis.plot(x[own, 0], y[own], ".", markersize=2, color=colour, label=player)
            if not maximizer.all():
                axis.legend(markerscale=4)
        axis.set(
            xlabel=f"feature {features[0]}",
            ylabel=name if len(features) == 1 else f"feature {features[1]}",
        )
    return axes[0].figure


def error_against_cost(solution: Solution, axis: Any = None) -> Any:
    """The history's error, or else its change, against transitions; a `Figure`."""
    axis = _figure(1)[1][0] if axis is None else axis
    history = solution.history
    name = next(name for name in ("error", "change", "residual") if name in history)
    y = np.asarray(history[name])
    costed = "transitions" in history and np.min(history["transitions"]) > 0
    x = np.asarray(history["transitions"]) if costed else np.arange(1, len(y) + 1)
    shown = np.isfinite(y) & (y > 0)
    axis.plot(x[shown], y[shown], "o-", color=_COLOURS[0], markersize=4)
    axis.set(xlabel="transitions" if costed else "iteration", ylabel=name)
    if shown.any():
        axis.set(xscale="log" if costed else "linear", yscale="log")
    return axis.figure


def overview(solution: Solution) -> Any:
    """Value, policy, and error against cost, side by side; a `Figure`."""
    figure, axes = _figure(3)
    value_and_policy(solution, axes=axes[:2])
    error_against_cost(solution, axes[2])
    return figure


def convergence(states: Any, optimal: Any, values: Any, step: str = "iteration") -> Any:
    """The EIS paper's Figure 1, from values [T, N] at scalar states [N]; a `Figure`."""
    from matplotlib import colormaps

    figure, (left, right) = _figure(2)
    states, optimal, values = map(np.asarray, (states, optimal, values))
    gaps = np.flatnonzero(np.diff(states) > 4 * np.median(np.diff(states))) + 1

    def curve(y: np.ndarray, *style: Any, **options: Any) -> None:
        left.plot(np.insert(states, gaps, np.nan), np.insert(y, gaps, np.nan), *style, **options)

    shown = np.unique(np.geomspace(1, len(values), 5).round().astype(int))
    for t, shade in zip(shown, np.linspace(0.35, 1, len(shown)), strict=True):
        curve(values[t - 1], color=colormaps["Blues"](shade), label=f"{step} {t}")
    curve(optimal, "--", color="crimson", label="value iteration")
    left.set(xlabel="state", ylabel="value")
    left.legend(fontsize="small")
    distances, steps = abs(values - optimal), np.arange(1, len(values) + 1)
    right.semilogy(steps, distances.max(1), "o-", color=_COLOURS[0], label="maximum")
    right.semilogy(steps, distances.mean(1), "s-", color=_COLOURS[1], label="average")
    right.set(xlabel=step, ylabel="distance to value iteration")
    right.locator_params(axis="x", integer=True)
    right.legend()
    return figure
