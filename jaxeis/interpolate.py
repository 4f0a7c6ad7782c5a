"""A grid's value and policy as functions of a state."""

import dataclasses
from typing import Any

import jax
import numpy as np

from . import rules
from .backup import one_step, preference
from .core import Game
from .discretize import MAX_KNOTS, Discretization, surface
from .functions import FromQ, Lookahead, Policy, Value
from .iterate import solve_table
from .quadrature import exact_outcomes
from .region import Axes, lattice
from .table import Table

TIE = 1e-6  # of the largest value: Qs this close differ only by the rounding of the simulator
SLIGHT = 1e-3  # likewise: a value, or a delay, that is not worth another kind of policy


def blank_policy(game: Game) -> Policy:
    """A policy in the form of every stage's."""
    axes = [[np.zeros(1)] * rules.num_features(game)] * rules.sides(game)
    advantages = None if exact_outcomes(game) else np.zeros((1, game.num_actions))
    return interpolants(game, axes, np.zeros(1), advantages, True)[1]


def interpolants(
    game: Game, axes: Axes, values: np.ndarray, advantages: Any, padded: bool
) -> tuple[Value, Policy]:
    """From values [N] and advantages [N, A] at the nodes; padded, so that stages compile once.

    Without advantages, the policy looks ahead.
    """
    capacity = 2**14 if len(axes[0]) == 1 else 2**18
    while capacity < len(values):
        capacity *= 16
    knots, room = lattice(axes, MAX_KNOTS + 1 if padded else None), capacity if padded else None
    model = surface(knots, values[:, None], room)
    if advantages is None:
        return Value(game, model), Policy(game, Lookahead(model, 1))
    return Value(game, model), Policy(game, FromQ(surface(knots, advantages, room)))


def advantages_of(finite: Discretization, values: np.ndarray) -> np.ndarray | None:
    """Q less the best Q at the nodes, [N, A]. For an illegal action, a near node's stands in.

    None if the policy does better to look ahead: where expectations are exact, and no ties need
    breaking. With sampled noise, the nodes' Q rests on more draws than a policy could make.
    """
    table, placement, alias = finite.table, finite.placement, finite.placement.alias()
    discount, exact = float(finite.original.discount), exact_outcomes(finite.original)
    if exact and discount < 1:
        return None
    gaps = _gaps(table, discount, values)
    delays = _delays(table, values, gaps) if discount == 1 else np.zeros(1)
    if exact and not delays.any():
        return None
    gaps += delays
    columns = []
    for gap, legal in zip(gaps, table.legal, strict=True):
        nearest = placement.nearest(legal[alias])
        columns.append(np.where(nearest < 0, gaps.min() - 1, gap[alias[nearest]]))
    return np.stack(columns, 1) * np.where(table.maximizer[alias], 1, -1)[:, None]


def _gaps(table: Table, discount: float, values: np.ndarray) -> np.ndarray:
    """What each action [A, S] gains its mover, against the best."""
    later = (table.transitions @ values).reshape(table.rewards.shape)
    scores = preference(one_step(table.rewards, discount, later), table.legal, table.maximizer)
    return np.where(table.legal, scores - scores.max(0), 0)


def _delays(table: Table, values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Gaps [A, S] among the best actions, as the least discount would set them.

    At discount 1, to wait for free is as good as to act, but a policy that always waits earns 0.
    """
    size = abs(values).max()
    tied = table.legal & (gaps >= -TIE * size)
    if not (np.isfinite(size) and ((tied.sum(0) > 1) & (abs(values) > SLIGHT * size)).any()):
        return np.zeros_like(gaps)
    waiting = dataclasses.replace(table, rewards=tied * -values[None], legal=tied)
    solved = solve_table(waiting, 1 - TIE, SLIGHT * size / 10, 2000)
    if solved.interrupted:
        raise KeyboardInterrupt
    delays = _gaps(waiting, 1 - TIE, solved.values)
    return delays * (delays.min() < -SLIGHT * size)


def carried_over(value: Value, axes: Axes) -> np.ndarray:
    """An earlier stage's value at new nodes [N]."""
    knots, counts, table = map(
        np.asarray, (*jax.tree.leaves(value.model.lattice), value.model.values)
    )
    found = []
    for side, own in enumerate(np.split(table[:, 0], counts.prod(1).cumsum()[:-1])):
        values = own.reshape(counts[side]).astype(float)
        for axis, new in enumerate(axes[side]):
            at = np.interp(new, knots[side, axis, : counts[side, axis]], range(counts[side, axis]))
            near, far = (values.take(f(at).astype(int), axis) for f in (np.floor, np.ceil))
            values = near + (far - near) * (at % 1).reshape(-1, *[1] * (values.ndim - 1 - axis))
        found.append(values.ravel())
    return np.concatenate(found)
