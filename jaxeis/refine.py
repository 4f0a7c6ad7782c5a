"""`solve` on a grid: simulate the nodes, iterate to the fixed point, audit, and refine.

A stage simulates its nodes once and iterates on those draws, so iterations cost no transitions.
The next stage has more knots where the error comes from, or more draws.
"""

import bisect
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from . import audit, batch, rules
from .adapt import Diagnosis, diagnose
from .audit import Effort, Findings
from .backup import one_step, preference
from .core import INTERRUPTED, OUT_OF_BUDGET, REACHED, Game, Solution
from .discretize import MAX_KNOTS, Discretization, cost, simulate, surface
from .functions import FromQ, Lookahead, Policy, Value
from .iterate import solve_table
from .measure import RUN
from .noise import Key
from .place import place
from .progress import progress
from .quadrature import exact_outcomes
from .region import Axes, Region, count_nodes, lattice
from .seeds import Seed
from .walk import Visited

MAX_CONTINUOUS, MAX_ENTRIES, MAX_NODES, MAX_STAGES = 4, 6e7, 4e6, 48
FIRST_CELLS = 8, 8, 4, 4  # by the number of continuous features
GROWTH = 5  # the most by which one stage multiplies the nodes
MAX_ENDLESS = 3  # stages in a row whose value is not finite; a coarse grid can miss an ending
FINEST = "reached the finest grid"
ENDLESS = "does not converge: play can go on for ever with rewards; use a discount below 1"


class _Plan(NamedTuple):
    """A stage's knots, the draws at each node, and the first audit's size."""

    axes: Axes
    width: int
    effort: Effort


class _Progress(NamedTuple):
    """All that a stage hands to the next, and so what a checkpoint holds.

    Attributes:
        plan: Of the next stage; None at the end.
        solution: So far; None at the start.
        added: The audited states, from which the nodes' states are sought if need be.
    """

    plan: _Plan | None
    solution: Solution | None
    added: list[Visited]


def fits(region: Region) -> bool:
    """Whether a grid can be refined far enough to be worth trying."""
    return (~region.whole).sum() <= MAX_CONTINUOUS and count_nodes(region.axes(12)) <= MAX_NODES / 8


def blank_policy(game: Game) -> Policy:
    """A policy in the form of every stage's."""
    axes = [[np.zeros(1)] * rules.num_features(game)] * rules.sides(game)
    return _functions(game, axes, np.zeros(1), np.zeros((1, game.num_actions)), True)[1]


def _functions(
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


def _advantages(finite: Discretization, values: np.ndarray) -> np.ndarray:
    """Q less the best Q at the nodes, [N, A]. Where an action is illegal, a near node's stands in."""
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


def _carried_over(value: Value, axes: Axes) -> np.ndarray:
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


class _Solver(NamedTuple):
    seed: Seed
    game: Game
    region: Region
    tolerance: float
    budget: float
    spent: int  # before the first stage

    def start(self) -> _Progress:
        cells = FIRST_CELLS[max((~self.region.whole).sum(), 1) - 1]
        effort = Effort.of(self.game, audit.full_draws(self.budget))
        plan = _Plan(self.region.axes(cells), 2 * RUN, effort._replace(draws=effort.draws // 16))
        return _Progress(plan, None, [])

    def _full(self, effort: Effort) -> Effort:
        return effort._replace(draws=max(effort.draws, audit.full_draws(self.budget)))

    def stage(self, before: _Progress) -> _Progress:
        assert before.plan
        game, plan, last = self.game, before.plan, before.solution
        history = last.history if last else {"error": (), "transitions": (), "value": ()}
        seed, region = self.seed.child(len(history["error"])), self.region
        region = region.including(batch.concatenate(before.added)) if before.added else region
        spent, guess = int(last.transitions) if last else self.spent, None
        placement = place(game, region, plan.axes)
        closing = audit.cost(game, blank_policy(game), self._full(plan.effort))
        width = self._width(plan, int(placement.valid.sum()))
        if last:
            guess = _carried_over(last.value, plan.axes)
        elif (least := spent + cost(game, placement.valid.sum(), width) + closing) > self.budget:
            raise ValueError(f"The budget is too small: a grid needs {least:,}.")
        finite = simulate(seed.child(0), game, placement, width, guess)
        spent += finite.transitions
        start = None if guess is None else np.append(guess[finite.placement.valid], 0)
        goal = self.tolerance / 100
        solved = solve_table(finite.table, float(game.discount), goal, 2000, start)
        if getattr(solved, "interrupted", False):
            raise KeyboardInterrupt
        values = solved.values[finite.placement.alias()]
        advantages = None if exact_outcomes(game) else _advantages(finite, solved.values)
        audited = _functions(game, plan.axes, values, advantages, True)

        def look(index: int, effort: Effort) -> Findings:
            return audit.audit(seed.child(index), game, *audited, effort)

        def decide(found: Findings, effort: Effort) -> tuple[_Plan | None, str]:
            # A quick audit's walks are short, so what they leave unseen is for the full one.
            error = found.error - found.unseen * (effort != self._full(effort))
            errors = [*history["error"], error if np.isfinite(solved.error) else math.inf]
            if np.isnan(found.error) or errors[-1] <= self.tolerance:
                return None, REACHED if errors[-1] <= self.tolerance else audit.failure(found)
            if np.isinf(errors[-MAX_ENDLESS:]).sum() == MAX_ENDLESS:
                return None, ENDLESS
            why = diagnose(region, finite, solved, advantages, found, width, self.tolerance)
            left = self.budget - spent
            ahead, reason = self._next(plan, finite, found, effort, why, left, len(errors))
            return ahead, reason + ("" if ahead else self._advice(reason, errors, values))

        # Only a full audit may end the run, so a quick one is made only if there is room for both.
        effort = self._full(plan.effort)
        if spent + closing + audit.cost(game, audited[1], plan.effort) <= self.budget:
            effort = plan.effort
        found = look(1, effort)
        spent += int(found.transitions)
        ahead, message = decide(found, effort)
        if not ahead and effort != self._full(effort) and not np.isnan(found.error):
            found = look(2, effort := self._full(effort))
            spent += int(found.transitions)
            ahead, message = decide(found, effort)
        if np.isnan(found.error) and not last:
            raise ValueError(message)

        error = float(found.error) if np.isfinite(solved.error) else math.inf
        value, policy = _functions(game, plan.axes, values, advantages, False)
        value = value.replace(covered=found.covered)
        history = {
            "error": np.append(history["error"], error),
            "transitions": np.append(history["transitions"], spent),
            "value": (*history["value"], value),
        }
        solution = Solution(value, policy, error, message == REACHED, spent, history, message)
        return _Progress(ahead, solution, [*before.added, found.visited])

    def _next(
        self,
        plan: _Plan,
        finite: Discretization,
        found: Findings,
        effort: Effort,
        why: Diagnosis,
        left: float,
        stages: int,
    ) -> tuple[_Plan | None, str]:
        """The next stage, or None and the reason; after an audit of this `effort`."""
        game, tolerance, states = self.game, self.tolerance, len(finite.noise.T)
        doubt, proposals, before = found.verdict.noise, why.proposals, self._width(plan, states)
        width = plan.width
        if not exact_outcomes(game) and (
            why.noise > max(tolerance, why.spacing) / 3 or not len(proposals.knots)
        ):
            width = before * (4 if why.noise > tolerance / 2 else 2)
        if not exact_outcomes(game) and doubt > max(tolerance, found.error) / 2:
            draws = int(min(4 * effort.draws, max(left / 3, audit.full_draws(self.budget))))
            effort = effort._replace(draws=draws, focus=4 if draws > effort.lanes * 2**10 else 1)
        else:
            effort = plan.effort
        left -= audit.cost(game, blank_policy(game), self._full(effort))

        def grown(count: int) -> float:
            return count_nodes(proposals.added(plan.axes, count)) / count_nodes(plan.axes)

        def too_fine(count: int) -> bool:
            # A row has more entries in a finer grid, but no more than its draws can give.
            growth, entries = grown(count), finite.table.transitions.nnz
            rows = growth * finite.table.transitions.shape[0]
            most = rows * 2 ** len(plan.axes[0]) * (exact_outcomes(game) or width)
            crowded = min(entries * growth * max(growth, width / before), most) > MAX_ENTRIES
            return crowded or growth * len(finite.placement.valid) > MAX_NODES

        def too_dear(count: int, width: int) -> bool:
            states_then = int(1.02 * states * grown(count)) + 8
            return (
                cost(game, states_then, self._width(plan._replace(width=width), states_then)) > left
            )

        def most(fails: Any, counts: range) -> int:
            return bisect.bisect_left(counts, True, key=fails) - 1

        wanted = most(lambda count: grown(count) > GROWTH, range(len(proposals.knots) + 1))
        fitting = most(too_fine, range(wanted + 1))
        count = most(lambda count: too_dear(count, width), range(fitting + 1))
        reason = OUT_OF_BUDGET if count < fitting else FINEST
        if count < 0 <= fitting:  # so at least use what is left on draws
            count, widths = 0, range(before, width, max(2 * RUN, width // 64))
            width = [0, *widths][1 + most(lambda width: too_dear(0, width), widths)]
        wider = width / before if width > plan.width else 1
        gain = grown(count) * wider if count >= 0 and width else 0
        # A stage that is cut short and barely larger would cost as much and gain nothing.
        if stages >= MAX_STAGES or gain <= (1 if count == wanted and reason == FINEST else 1.3):
            return None, reason
        return _Plan(proposals.added(plan.axes, count), width, effort), ""

    def _width(self, plan: _Plan, states: int) -> int:
        """The plan's width, or more while that costs little beside the quickest audit."""
        cheap = audit.full_draws(self.budget) // (64 * states * self.game.num_actions)
        return max(plan.width, cheap // (2 * RUN) * 2 * RUN)

    def _advice(self, reason: str, errors: list[float], values: np.ndarray) -> str:
        if len(errors) > 3 and errors[-1] > errors[-4] / 1.5:
            return (
                "; the error is not falling, as where the value jumps, but the policy may be good"
            )
        if reason != OUT_OF_BUDGET:
            return ""
        if isinstance(self.game.noise, Key):
            return "; noise declared as Choice, Uniform or Normal converges far faster than a Key"
        return "; raise the budget or the tolerance"


def refine(
    seed: Seed, game: Game, region: Region, tolerance: float, budget: float, spent: int, saves: Any
) -> Solution:
    """`saves` reads and writes the run's checkpoint."""
    solver = _Solver(seed, game, region, tolerance, budget, spent)
    state = solver.start()
    if saved := saves.read():
        plan = saved["plan"] and _Plan(*saved["plan"][:2], Effort(*saved["plan"][2]))
        forms = jax.tree.structure([region.seen] * len(saved["solution"].history["error"]))
        state = _Progress(plan, saved["solution"], forms.unflatten(saved["added"]))
    with progress(None, "stages") as bar:
        try:
            while state.plan:
                state = solver.stage(state)
                plan = state.plan and (*state.plan[:2], tuple(state.plan.effort))
                content = {
                    "plan": plan,
                    "solution": state.solution,
                    "added": jax.tree.leaves(state.added),
                }
                saves.write(len(state.added), content)
                bar.set_postfix(error=f"{state.solution.error:.2g}", refresh=False)
                bar.update()
        except KeyboardInterrupt:
            if not state.solution:
                raise
    assert state.solution
    return state.solution.replace(message=INTERRUPTED) if state.plan else state.solution
