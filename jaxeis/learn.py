"""`solve` with a network: EIS with its parts chosen from the game, watched for divergence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import audit, batch, rules
from .audit import Effort, Findings
from .backup import Branches, select
from .core import INTERRUPTED, OUT_OF_BUDGET, REACHED, Game, Solution, State, overrides
from .eis import EIS, EISState
from .explore import EpsilonGreedyPlay, Explored
from .functions import Lookahead, Policy, Value
from .loop import drive, read_count
from .mcts import GumbelMCTS
from .neural import Neural
from .search import SparseSampling
from .seeds import Seed, nth_key

ROUNDS = 20  # checks of the error, spread over the budget
RATE = 4e-3
POLICY_WIDTH = 64  # draws with which the policy looks ahead
REVISITED = 64  # of the explorer's states are the last audit's worst misses


class _Revisiting(EpsilonGreedyPlay):
    """Self-play whose last REVISITED states stay where they are put."""

    def __call__(self, key: Array, game: Game, memory: State, logits: Any) -> Explored:
        found = super().__call__(key, game, memory, logits)
        plays = jnp.arange(self.queries) < self.queries - REVISITED
        states = select(plays, found.states, memory)
        return found._replace(states=states, memory=states)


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
        search = GumbelMCTS(32, exact_leaves=True)  # the mean return is not the optimal value
    hidden = (64, 64) if rules.num_features(game) <= 16 else (128, 128)
    horizon = min(200.0, 2 / max(1 - float(game.discount), 1e-9))
    anywhere = 0.25 if overrides(game, "initial_state") else 1.0
    explorer = _Revisiting(1024, 3 if contest else 8, horizon, anywhere, 0.4 if contest else 0.15)
    regressor = Neural(hidden=hidden, steps=32, learning_rate=RATE)
    return EIS(search, regressor, explorer, replay=4 if contest else 1)


def learn(
    keys: list[Array],
    game: Game,
    random: bool,
    tolerance: float,
    budget: float,
    spent: int,
    checkpoint: Any,
    identity: Any,
) -> Solution:
    eis, width = choose(game, random), POLICY_WIDTH if random else 1
    start, queries = eis.init(keys[0], game), eis.explorer.queries
    spent += int(read_count(start.spent))
    each = eis.search.cost(game, queries).transitions + queries * eis.explorer.stride
    full = Effort.of(game, audit.full_draws(budget))
    quick = full._replace(draws=full.draws // 32)

    def functions(model: Any) -> tuple[Value, Policy]:
        return Value(game, model), Policy(game, Lookahead(model, width))

    check, closing = (audit.cost(game, functions(start.model)[1], x) for x in (quick, full))
    rounds = int(min(ROUNDS, (budget - spent - closing) // (4 * max(each, check))))
    if rounds < 1:
        least = spent + closing + 4 * max(each, check)
        raise ValueError(f"The budget is too small: a network needs {least:,}.")
    allowance = (budget - spent - closing) / rounds

    def one_round(key: Array, before: _Progress) -> tuple[_Progress, dict[str, Any]]:
        state, largest, left = before.state, [], budget - closing - float(before.spent)
        last = left < 1.5 * allowance
        iterations = int(((left if last else allowance) - check) // each)
        for iteration in range(iterations):
            # The fits get gentler towards the end of the budget, which settles the last digits.
            share = (left - iteration * each) / (rounds * allowance)
            rate = float(before.rate) * min(1, 0.05 + 2 * share)
            loop = eis.replace(regressor=eis.regressor.replace(learning_rate=rate))
            state, info = loop.step(nth_key(key, iteration), game, state)
            largest.append((info["change"], info["fit"]))
        rate, total, broken = before.rate, before.spent + iterations * each, not state.finite
        if _diverged(before.state, state, np.array(largest)):
            state = before.state._replace(iteration=state.iteration, memory=state.memory)
            rate = rate / 3
        # Only a full audit may end the run.
        for index, effort in enumerate([full] if last else [quick, full]):
            seed = Seed.of(key, np).child(iterations + index)
            found = audit.audit(seed, game, *functions(state.model), effort)
            total += found.transitions
            if not found.error <= tolerance:
                break
        error = np.float64("nan" if broken else found.error)
        after = _Progress(
            state._replace(memory=_revisiting(state.memory, found)), error, total, rate
        )
        return after, {"error": error, "transitions": total, "covered": found.covered}

    def finished(now: _Progress) -> bool:
        return now.error <= tolerance or budget - closing - now.spent < check + each

    first = _Progress(start, *np.array([np.inf, spent, RATE]))
    run = drive(one_round, keys[1], first, 2 * ROUNDS, checkpoint, identity, finished)
    (value, policy), error = functions(run.state.state.model), float(run.state.error)
    stop = "a target was not finite" if np.isnan(error) else OUT_OF_BUDGET
    message = REACHED if error <= tolerance else INTERRUPTED if run.interrupted else stop
    history = dict(run.history)
    value = value.replace(covered=history.pop("covered")[-1]) if "covered" in history else value
    return Solution(value, policy, error, error <= tolerance, run.state.spent, history, message)


def _revisiting(memory: State, found: Findings) -> State:
    """The explorer's states, with the audited ones that add most to the error in the last rows."""
    worst = np.argsort(-np.nan_to_num(abs(found.verdict.residual) * found.verdict.visits))
    misses = batch.take(
        found.visited.states, np.resize(worst[found.visited.live[worst]], REVISITED)
    )
    return batch.concatenate([batch.take(jax.device_get(memory), slice(-REVISITED)), misses])


def _diverged(before: EISState, after: EISState, gaps: np.ndarray) -> bool:
    """From each iteration's `change` and `fit` [T, 2]: whether the targets are not finite, run
    away from the fit instead of settling on it, or are far farther from the fit than they were
    before it."""
    early, late = (np.median(part) for part in np.array_split(gaps[:, 0].repeat(2), 2))
    runs_away = late > 4 * early and late > 10 * float(before.model.scale[0]) > 0
    size = float(after.model.scale[0] + 1e-4 * abs(after.model.mean[0]))
    fitted = (gaps[:, 1] <= 10 * gaps[:, 0] + size).all() and size < np.inf
    return bool(runs_away or not (after.finite and fitted))
