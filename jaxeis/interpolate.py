"""A grid's value and policy as functions of a state."""

from typing import Any

import jax
import numpy as np

from . import rules
from .backup import one_step, preference
from .core import Game
from .discretize import MAX_KNOTS, Discretization, surface
from .functions import FromQ, Lookahead, Policy, Value
from .quadrature import exact_outcomes
from .region import Axes, lattice


def blank_policy(game: Game) -> Policy:
    """A policy in the form of every stage's."""
    axes = [[np.zeros(1)] * rules.num_features(game)] * rules.sides(game)
    return interpolants(game, axes, np.zeros(1), np.zeros((1, game.num_actions)), True)[1]


def interpolants(
    game: Game, axes: Axes, values: np.ndarray, advantages: Any, padded: bool
) -> tuple[Value, Policy]:
    """From values [N] and advantages [N, A] at the nodes; padded, so that stages compile once.

    With exact expectations the policy looks ahead. Otherwise it reads the nodes' Q, which rests
    on far more draws than a policy could make at every call.
    """
    capacity = 2**14 if len(axes[0]) == 1 else 2**18
    while capacity < len(values):
        capacity *= 16
    knots, room = lattice(axes, MAX_KNOTS + 1 if padded else None), capacity if padded else None
    model = surface(knots, values[:, None], room)
    if exact_outcomes(game):
        return Value(game, model), Policy(game, Lookahead(model, 1))
    return Value(game, model), Policy(game, FromQ(surface(knots, advantages, room)))


def advantages_of(finite: Discretization, values: np.ndarray) -> np.ndarray:
    """Q less the best Q at the nodes, [N, A]. For an illegal action, a near node's stands in."""
    table, placement, alias = finite.table, finite.placement, finite.placement.alias()
    later = (table.transitions @ values).reshape(table.rewards.shape)
    q = one_step(table.rewards, float(finite.original.discount), later)
    scores = preference(q, table.legal, table.maximizer)
    gaps = np.where(table.legal, scores - scores.max(0), 0)
    columns = []
    for gap, legal in zip(gaps, table.legal, strict=True):
        nearest = placement.nearest(legal[alias])
        columns.append(np.where(nearest < 0, gaps.min() - 1, gap[alias[nearest]]))
    return np.stack(columns, 1) * np.where(table.maximizer[alias], 1, -1)[:, None]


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
