"""How large a grid's next stage is to be, within the budget and the memory."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from . import audit
from .adapt import Diagnosis
from .audit import Effort, Findings
from .core import OUT_OF_BUDGET, Game
from .discretize import Discretization, cost
from .functions import Policy
from .measure import RUN
from .noise import Key
from .quadrature import exact_outcomes
from .region import Axes, Region, count_nodes

MAX_CONTINUOUS, MAX_ENTRIES, MAX_NODES, MAX_STAGES = 4, 6e7, 4e6, 48
FIRST_CELLS = 8, 8, 4, 4  # by the number of continuous features
GROWTH = 5  # the most by which one stage multiplies the nodes
LEAST_GROWTH = 1.3  # of a stage that is cut short; a smaller one is not worth its cost
QUICK = 16  # a full audit has this many times the draws of one that only guides the next stage
FOCUS = 4  # see `Effort`; for an audit whose own noise is most of the error
FINEST = "reached the finest grid"


class Stage(NamedTuple):
    """A stage's knots, the least draws at each node, and the size of its first audit."""

    axes: Axes
    width: int
    effort: Effort


def fits(region: Region) -> bool:
    """Whether a grid can be refined far enough to be worth trying."""
    return (~region.whole).sum() <= MAX_CONTINUOUS and count_nodes(region.axes(12)) <= MAX_NODES / 8


class Budget(NamedTuple):
    """`policy` has the form of every stage's, which sets what an audit costs."""

    game: Game
    policy: Policy
    tolerance: float
    calls: float

    def first(self, region: Region) -> Stage:
        cells = FIRST_CELLS[max((~region.whole).sum(), 1) - 1]
        effort = Effort.of(self.game, audit.full_draws(self.calls))
        return Stage(region.axes(cells), 2 * RUN, effort._replace(draws=effort.draws // QUICK))

    def full(self, effort: Effort) -> Effort:
        """An audit that may end the run."""
        return effort._replace(draws=max(effort.draws, audit.full_draws(self.calls)))

    def audits(self, *efforts: Effort) -> int:
        return sum(audit.cost(self.game, self.policy, effort) for effort in efforts)

    def width(self, least: int, states: int) -> int:
        """Draws at each node: more than `least` while that costs little beside a quick audit."""
        cheap = audit.full_draws(self.calls) // (4 * QUICK * states * self.game.num_actions)
        return int(max(least, cheap // (2 * RUN) * 2 * RUN))

    def following(
        self, stage: Stage, finite: Discretization, found: Findings, why: Diagnosis, spent: int
    ) -> Stage | str:
        """The next stage, or the reason that there is none."""
        game, states, proposals = self.game, finite.noise.shape[1], why.proposals
        before, width, effort = self.width(stage.width, states), stage.width, stage.effort
        if not exact_outcomes(game):
            spacing = min(why.spacing, found.error)  # at a jump, the grid expects too much
            if why.noise > max(self.tolerance, spacing) / 3 or not len(proposals.knots):
                width = before * (4 if why.noise > self.tolerance / 2 else 2)
            if found.verdict.noise > max(self.tolerance, found.error, why.noise) / 2:
                most = max((self.calls - spent) / 3, audit.full_draws(self.calls))
                draws = int(min(4 * found.draws, most))
                effort = Effort(draws, effort.lanes, FOCUS if draws > 2**10 * effort.lanes else 1)
        left = self.calls - spent - self.audits(self.full(effort))

        def grown(count: int) -> float:
            return count_nodes(proposals.added(stage.axes, count)) / count_nodes(stage.axes)

        def too_fine(count: int) -> bool:
            # A row has more entries in a finer grid, but no more than its draws can give.
            growth, matrix = grown(count), finite.table.transitions
            most = (
                matrix.shape[0]
                * 2 ** len(stage.axes[0])
                * (exact_outcomes(game) or max(width, before))
            )
            entries = growth * min(matrix.nnz * max(growth, width / before), most)
            return entries > MAX_ENTRIES or growth * count_nodes(stage.axes) > MAX_NODES

        def too_dear(count: int, width: int) -> bool:
            later = int(min(1.1 * states, count_nodes(stage.axes)) * grown(count)) + 1
            return cost(game, later, self.width(width, later)) > left

        wanted = _last_fit(lambda count: grown(count) > GROWTH, range(len(proposals.knots) + 1))
        fitting = _last_fit(too_fine, range(wanted + 1))
        count = _last_fit(lambda count: too_dear(count, width), range(fitting + 1))
        reason = OUT_OF_BUDGET if count < fitting else FINEST
        if count < 0 <= fitting:  # then at least use what is left on draws
            count, widths = 0, range(before, width, max(2 * RUN, width // 64))
            width = _last_fit(lambda width: too_dear(0, width), widths)
        if count < 0 or width < 0:
            return reason
        growth = grown(count) * (width / before if width > stage.width else 1)
        if growth <= (1 if count == wanted and reason == FINEST else LEAST_GROWTH):
            return reason
        return Stage(proposals.added(stage.axes, count), width, effort)

    def advice(self, reason: str, errors: list[float], size: float) -> str:
        """The reason for stopping, with a remedy if the stages' errors show that it would help.
        `size` is that of the values."""
        horizon = min(1 / max(1 - float(self.game.discount), 1e-9), 16)
        if errors[-1] < horizon * size * np.finfo(jnp.result_type(float)).eps:
            return f"the tolerance is below the rounding of {jnp.result_type(float)} values"
        if len(errors) > 3 and min(errors[-2:]) > errors[len(errors) // 2 - 1] / 2:
            return f"{reason}; the error is not falling, as where the value jumps"
        if reason != OUT_OF_BUDGET:
            return reason
        if isinstance(self.game.noise, Key):
            return f"{reason}; noise declared as Choice, Uniform or Normal converges far faster"
        # An error that is still of the values' own order may be a jump's, which no budget mends.
        return f"{reason}; raise the budget or the tolerance" if errors[-1] < size / 20 else reason


def _last_fit(fails: Callable[[int], bool], options: range) -> int:
    """The last option before those that fail; -1 if they all do."""
    index = bisect.bisect_left(options, True, key=fails)
    return options[index - 1] if index else -1
