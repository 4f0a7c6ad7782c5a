"""`solve` with a network: EIS with its parts chosen from the game, watched for divergence."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from . import rules
from .backup import Branches
from .core import INTERRUPTED, OUT_OF_BUDGET, REACHED, Game, Solution, overrides
from .eis import EIS, EISState
from .explore import EpsilonGreedyPlay
from .functions import Lookahead, Policy, Value
from .loop import drive, read_count
from .mcts import GumbelMCTS
from .neural import Neural
from .residual import error_cost, estimate_error
from .search import SparseSampling
from .seeds import nth_key, split

ROUNDS = 20  # checks of the error, spread over the budget
RATE = 4e-3


class _Progress(NamedTuple):
    state: EISState
    error: Any
    spent: Any
    rate: Any


def choose(game: Game, random: bool) -> EIS:
    """A search of a few dozen leaves, and self-play that also visits the sampled states."""
    actions, contest = (
        game.num_actions,
        overrides(game, "maximizer") and overrides(game, "terminal"),
    )
    width = Branches.of(game, 8).count if random else 1
    depth = max(1, min(4, int(np.log(32.5) / np.log(max(2, actions * width)))))
    search: Any = SparseSampling(depth, width)
    if (contest and not random) or actions * width > 256:
        search = GumbelMCTS(32)
    hidden = (64, 64) if rules.num_features(game) <= 16 else (128, 128)
    horizon = min(200.0, 2 / max(1 - float(game.discount), 1e-9))
    anywhere = 0.25 if overrides(game, "initial_state") else 1.0
    explorer = EpsilonGreedyPlay(
        1024, 3 if contest else 8, horizon, anywhere, 0.4 if contest else 0.15
    )
    regressor = Neural(hidden=hidden, steps=32, learning_rate=RATE)
    return EIS(search, regressor, explorer, replay=4 if contest else 1)


def learn(
    key: Array,
    game: Game,
    random: bool,
    tolerance: float,
    budget: float,
    spent: int,
    checkpoint: Any,
) -> Solution:
    keys, eis, width = split(key, 2), choose(game, random), 64 if random else 1
    start = eis.init(keys[0], game)
    spent += int(read_count(start.spent))
    queries = eis.explorer.queries
    each = eis.search.cost(game, queries).transitions + queries * eis.explorer.stride
    check = error_cost(game, width)
    rounds = int(min(ROUNDS, (budget - spent) // (4 * max(each, check))))
    if rounds < 1:
        raise ValueError(
            f"The budget is too small: a network needs {spent + 4 * max(each, check):,}."
        )
    iterations = int(((budget - spent) / rounds - check) // each)

    def one_round(key: Array, before: _Progress) -> tuple[_Progress, dict[str, Any]]:
        state, largest = before.state, []
        for iteration in range(iterations):
            # The fits get gentler towards the end of the budget, which settles the last digits.
            left = 1 - int(state.iteration) / (rounds * iterations)
            rate = float(before.rate) * min(1, 0.05 + 2 * left)
            loop = eis.replace(regressor=eis.regressor.replace(learning_rate=rate))
            state, info = loop.step(nth_key(key, iteration), game, state)
            largest.append((info["change"], info["fit"]))
        value, policy = Value(game, state.model), Policy(game, state.model)
        error, calls = estimate_error(nth_key(key, iterations), game, value, policy, width=width)
        total = before.spent + iterations * each + float(calls)
        after = _Progress(state, np.float64(error), total, before.rate)
        if _diverged(before.state, state, np.array(largest)):
            kept = before.state._replace(iteration=state.iteration, memory=state.memory)
            error = before.error if state.finite else np.float64("nan")
            after = _Progress(kept, error, total, before.rate / 3)
        return after, {"error": after.error, "transitions": total}

    first = _Progress(start, *np.array([np.inf, spent, RATE]))
    identity = game, tolerance, float(budget)
    run = drive(
        one_round, keys[1], first, rounds, checkpoint, identity, lambda x: x.error <= tolerance
    )
    model, error = run.state.state.model, float(run.state.error)
    stop = "a target was not finite" if np.isnan(error) else OUT_OF_BUDGET
    message = REACHED if error <= tolerance else INTERRUPTED if run.interrupted else stop
    policy = Policy(game, Lookahead(model, width))
    return Solution(
        Value(game, model), policy, error, error <= tolerance, run.state.spent, run.history, message
    )


def _diverged(before: EISState, after: EISState, gaps: np.ndarray) -> bool:
    """From each iteration's `change` and `fit` [T, 2]: whether the targets are not finite, run
    away from the fit instead of settling on it, or are missed by far more than their spread."""
    early, late = (np.median(part) for part in np.array_split(gaps[:, 0].repeat(2), 2))
    runs_away = late > 4 * early and late > 10 * float(before.model.scale[0]) > 0
    size = float(after.model.scale[0] + 1e-4 * abs(after.model.mean[0]))
    return bool(runs_away or not (after.finite and gaps[-1, 1] <= 100 * size < np.inf))
