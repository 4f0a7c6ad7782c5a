"""Pictures of a solution. They need Matplotlib: the `plot` extra."""

import textwrap
from typing import Any

import jax
import numpy as np

from . import batch, rules
from .core import Game, Solution, State, overrides
from .explore import UniformStates, wander

_COLOURS = "#1f6fb2", "#d9730d"


def _figure(panels: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((4.4 * panels, 3.6), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def _sampled(game: Game, count: int = 4096) -> State:
    """Live states to draw."""
    key = jax.random.key(0)
    states = UniformStates(count).init(key, game).states
    if overrides(game, "sample_state"):
        return states
    uniform: Any = np.zeros(game.num_actions)
    return wander(key, game, states, lambda _: uniform, 1.0, np.arange(count) % 64)[0]


def _view(game: Game, states: State) -> Any:
    """Features [N, D], movers [N] and endings [N]."""

    def one(state: State) -> Any:
        return [read(game, state) for read in (rules.features, rules.maximizer, rules.terminal)]

    return jax.device_get(batch.map_states(one, states, (batch.size(states),)))


def _names(game: Game) -> list[str]:
    """A label for each feature."""
    if overrides(game, "features"):
        return [f"feature {k}" for k in range(rules.num_features(game))]
    return [
        f"state{jax.tree_util.keystr(path)}{list(index) or ''}"
        for path, leaf in jax.tree.leaves_with_path(rules.state_spec(game))
        for index in np.ndindex(leaf.shape)
    ]


def value_and_policy(
    solution: Solution, features: Any = None, axes: Any = None, states: State = None
) -> Any:
    """The value and the action over one or two features; a `Figure`.

    Args:
        features: The index of a feature, or a pair. Default: the two that vary most finely.
        axes: Two Matplotlib axes to draw on.
        states: [N], to draw at. Default: the game's, with any other coordinates held fixed. A
            game with its own `features` cannot be sliced so.
    """
    axes, game, given = _figure(2)[1] if axes is None else axes, solution.value.game, states
    states = _sampled(game) if given is None else batch.as_states(game, given)[0]
    x, names = _view(game, states)[0], _names(game)
    variety = np.array([len(np.unique(column)) for column in x.T])
    features = np.sort(np.argsort(-variety, kind="stable")[:2]) if features is None else features
    features = np.atleast_1d(features)
    if len(features) not in (1, 2) or not np.isin(features, range(x.shape[1])).all():
        raise ValueError(f"features must be one or two of 0 to {x.shape[1] - 1}, not {features}.")
    held = np.setdiff1d(range(x.shape[1]), features)
    if given is None and len(held) and not overrides(game, "features"):
        centre = x[abs(x - x.mean(0))[:, held].sum(1).argmin()]
        states = rules.unflatten(game, np.where(np.isin(range(len(centre)), held), centre, x))
        where = ", ".join(f"{names[k]} = {centre[k]:.2g}" for k in held)
        axes[0].figure.suptitle(textwrap.shorten(f"At {where}", 120), size=9, parse_math=False)
    x, maximizer, ended = _view(game, states)
    for axis, name, read in zip(
        axes, ("value", "action"), (solution.value, solution.action), strict=True
    ):
        y, shown = np.asarray(read(states)), ~ended & ~np.isnan(solution.value(states))
        _draw(axis, x[shown][:, features], y[shown], maximizer[shown], name)
        axis.set_xlabel(names[features[0]], parse_math=False)
        axis.set_ylabel(names[features[1]] if len(features) == 2 else name, parse_math=False)
    return axes[0].figure


def _draw(axis: Any, x: np.ndarray, y: np.ndarray, maximizer: np.ndarray, name: str) -> None:
    """y [N] over one or two features, x [N, 1] or [N, 2]."""
    spots = max(1, len(np.unique(x, axis=0)))
    if x.shape[1] == 2:
        dots = axis.scatter(*x.T, c=y, s=np.clip(15_000 / spots, 12, 400), linewidths=0)
        axis.figure.colorbar(dots, ax=axis, label=name)
        return
    players = zip(("maximizer", "minimizer"), (maximizer, ~maximizer), _COLOURS, strict=True)
    for player, own, colour in players:
        axis.scatter(
            x[own], y[own], np.clip(1000 / spots, 2, 30), colour, linewidths=0, label=player
        )
    if not maximizer.all():
        axis.legend(markerscale=2)


def error_against_cost(solution: Solution, axis: Any = None) -> Any:
    """The history's error, or else its change, against transitions; a `Figure`."""
    axis = _figure(1)[1][0] if axis is None else axis
    history = solution.history
    name = next(name for name in ("error", "change", "residual") if name in history)
    y = np.asarray(history[name])
    costed = "transitions" in history and (np.diff(history["transitions"], prepend=0) > 0).all()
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
