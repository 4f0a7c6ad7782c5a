"""`solve` on a grid: simulate the nodes, iterate to the fixed point, audit, and refine.

A stage simulates its nodes once and iterates on those draws, so iterations cost no transitions.
The next stage has more knots where the error comes from, or more draws.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from .adapt import diagnose
from .audit import Effort, Findings, audit
from .core import INTERRUPTED, REACHED, Game, Solution
from .discretize import cost, simulate
from .expect import expect
from .interpolate import advantages_of, blank_policy, carried_over, interpolants
from .place import place
from .progress import progress
from .region import Region
from .seeds import Seed
from .stages import FINEST, MAX_STAGES, Budget, Stage

MAX_ENDLESS = 3  # stages in a row whose value is not finite; a coarse grid can miss an ending
HOPEFUL = 8  # about the most by which one stage cuts the error
ENDLESS = "does not converge: play can go on for ever with rewards; use a discount below 1"


class _Progress(NamedTuple):
    """All that a stage hands to the next, and so what a checkpoint holds.

    Attributes:
        stage: The next; None at the end.
        solution: So far; None at the start.
        region: With the audited states too, which may be the only ones near a new node.
    """

    stage: Stage | None
    solution: Solution | None
    region: Region

    def saved(self) -> dict[str, Any]:
        stage = self.stage and (*self.stage[:2], tuple(self.stage.effort))
        return {
            "stage": stage,
            "solution": self.solution,
            "seen": jax.tree.leaves(self.region.seen),
        }

    def restored(self, saved: dict[str, Any]) -> "_Progress":
        stage, seen = (
            saved["stage"],
            jax.tree.unflatten(jax.tree.structure(self.region.seen), saved["seen"]),
        )
        stage = stage and Stage(stage[0], stage[1], Effort(*stage[2]))
        return _Progress(stage, saved["solution"], self.region._replace(seen=seen))


def refine(
    seed: Seed, game: Game, region: Region, tolerance: float, calls: float, saves: Any
) -> Solution:
    """Within this many simulator calls, the region's included. `saves` are the checkpoint's."""
    budget = Budget(game, blank_policy(game), tolerance, calls)
    now = _Progress(budget.first(region), None, region)
    if saved := saves.read():
        now = now.restored(saved)
    with progress(None, "stages") as bar:
        try:
            while now.stage:
                now = _advance(seed, budget, now.stage, now.solution, now.region)
                assert now.solution
                saves.write(len(now.solution.history["error"]), now.saved())
                bar.set_postfix(error=f"{now.solution.error:.2g}", refresh=False)
                bar.update()
        except KeyboardInterrupt:
            if not now.solution:
                raise
    assert now.solution
    return now.solution.replace(message=INTERRUPTED) if now.stage else now.solution


def _advance(
    seed: Seed, budget: Budget, stage: Stage, last: Solution | None, region: Region
) -> _Progress:
    """Run one stage."""
    game, tolerance, full = budget.game, budget.tolerance, budget.full(stage.effort)
    history = last.history if last else {"error": (), "transitions": (), "value": ()}
    seed, spent = (
        seed.child(len(history["error"])),
        int(last.transitions) if last else region.transitions,
    )
    placement = place(game, region, stage.axes)
    width = budget.width(stage.width, states := int(placement.valid.sum()))
    if (
        not last
        and (least := spent + cost(game, states, width) + budget.audits(full)) > budget.calls
    ):
        raise ValueError(f"The budget is too small: a grid needs {least:,}.")

    guess = carried_over(last.value, stage.axes) if last else np.zeros(len(placement.valid))
    finite = simulate(seed.child(0), game, placement, width, guess)
    solved = finite.solve(tolerance / 100, np.append(guess[finite.placement.valid], 0))
    spent, values = spent + finite.transitions, solved.values[finite.placement.alias()]
    advantages = advantages_of(finite, solved.values)
    expected = expect(region, finite, solved, advantages)
    suspicion = None if advantages is None else lambda visited: expected.at(visited).sum(1)
    audited = interpolants(game, stage.axes, values, advantages, padded=True)

    def error_of(found: Findings) -> float:
        # The audit cannot look beside every node, but each node's draws tell of their own noise.
        error = math.hypot(found.error, expected.blur) if np.isfinite(solved.error) else math.inf
        # Nor does it claim less than the grid expects; but that is too much where the value jumps.
        return max(error, min(expected.error, tolerance))

    def decide(found: Findings, error: float) -> Stage | str:
        errors = [*history["error"], error]
        if np.isnan(error) or error <= tolerance:
            return REACHED if error <= tolerance else found.failure()
        if np.isinf(errors[-MAX_ENDLESS:]).sum() == MAX_ENDLESS:
            return ENDLESS
        why = diagnose(expected, found, width, region.whole, tolerance)
        ahead = (
            budget.following(stage, finite, found, why, spent)
            if len(errors) < MAX_STAGES
            else FINEST
        )
        return budget.advice(ahead, errors, expected.size) if isinstance(ahead, str) else ahead

    # Only a full audit may end the run, so a quick one is made only if there is room for both,
    # and the run seems to need another stage.
    hopeful = (
        last
        and last.error < HOPEFUL * tolerance
        and expected.spacing + expected.noise < tolerance / 2
    )
    both = (
        not hopeful
        and stage.effort != full
        and spent + budget.audits(stage.effort, full) <= budget.calls
    )
    for index, effort in enumerate([stage.effort, full] if both else [full], 1):
        found = audit(seed.child(index), game, *audited, effort, suspicion)
        spent += int(found.transitions)
        # A quick audit's walks are short, so what they leave unseen is for the full one.
        ahead = decide(found, error_of(found) - found.unseen * (effort != full))
        if isinstance(ahead, Stage) or np.isnan(found.error):
            break
    message, error = ahead if isinstance(ahead, str) else "", error_of(found)
    if np.isnan(error) and not last:
        raise ValueError(message)

    value, policy = interpolants(game, stage.axes, values, advantages, padded=False)
    value = value.replace(covered=found.covered)
    history = {
        "error": np.array([*history["error"], error], float),
        "transitions": np.array([*history["transitions"], spent], float),
        "value": (*history["value"], value),
    }
    solution = Solution(value, policy, error, message == REACHED, spent, history, message)
    return _Progress(
        None if isinstance(ahead, str) else ahead, solution, region.including(found.visited)
    )
