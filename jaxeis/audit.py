"""The audit of an approximate solution, from states and draws that its fit never saw.

It walks to wherever play can lead, screens many states with a few draws each, measures the
suspects and some random states with many, and weighs those residuals.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import batch, rules
from .core import Game
from .functions import Value, looks_ahead
from .measure import Edges, Frame, Measured, Probes, Setting, run_length
from .peaks import MAX_STEPS, find_peaks, has_peaks
from .probe import Prober
from .quadrature import Quadrature, exact_outcomes
from .screen import ONWARD, glance, screen, with_margin
from .seeds import Seed
from .struct import is_concrete
from .walk import RECORDS, Place, Visited, calls_per_move, walking_stride
from .weigh import Sample, Verdict, weigh

FULL = 10**7  # draws in an audit that may say "converged"
REPLICATES = 4  # independent estimates of each residual, which give its standard error
SCREENED = 0.3  # the share of the draws that goes to screening, unless expectations are exact
LEAST_DECAY = 2.0**-23  # for each move of endless play at discount 1; float32 can tell it from 0
MIN_LANES, MAX_LANES = 256, 2048


def full_draws(budget: float) -> int:
    return int(min(FULL, budget / 10))


class Effort(NamedTuple):
    """The size of an audit.

    Attributes:
        draws: Simulator calls for residuals; it may be traced.
        lanes: States in a block. A quarter as many are measured closely.
        focus: Measure this many times fewer states, with that many times more draws each.
    """

    draws: Any
    lanes: int
    focus: int = 1

    @staticmethod
    def of(game: Game, draws: int) -> "Effort":
        """With blocks small enough for an audit of an eighth of these draws."""
        most = max(1, draws // (64 * game.num_actions * run_length(game)))
        return Effort(draws, int(np.clip(2 ** int(math.log2(most)), MIN_LANES, MAX_LANES)))

    @property
    def walkers(self) -> int:
        return 2 * self.lanes // RECORDS  # so that a walk fills two blocks


class Findings(NamedTuple):
    """An audit's verdict on the G states that it measured closely.

    Attributes:
        covered: [2, D], the box of features in which the value may be asked for.
        unseen: The part of the error that allows for where play drifts after the walks end.
        draws, width: The draws in all, and those behind each residual.
    """

    verdict: Verdict
    visited: Visited
    covered: Any
    unseen: Any
    draws: Any
    width: Any
    transitions: Any

    @property
    def error(self) -> Any:
        """Of the value, and of what the policy earns."""
        return np.maximum(self.verdict.error, self.verdict.shortfall)

    def failure(self) -> str:
        """Why the error is NaN."""
        state = rules.show_state(self.visited.states, np.isnan(self.verdict.residual).argmax())
        return (
            f"In state {state}, which play can reach, a reward or a value is not finite, or no "
            "action is legal; mend step, or make the state terminal."
        )


class _Schedule(NamedTuple):
    stride: Any  # of the long walk
    rounds: Any  # of screening, each of two blocks
    steps: Any  # towards the peaks, likewise
    runs: Any  # of the close measurement, each of one block
    transitions: Any

    @staticmethod
    def of(xp: Any, game: Game, policy: Any, effort: Effort) -> "_Schedule":
        block, records = effort.lanes * game.num_actions * run_length(game), 2 * effort.lanes
        draws, share = xp.asarray(effort.draws, float), 1 if exact_outcomes(game) else SCREENED
        rounds = xp.maximum(xp.ceil(draws * share / (2 * block)), 1)
        runs = xp.maximum(xp.ceil(draws * (1 - share) / block), 1)
        each = calls_per_move(game, policy)
        stride = walking_stride(xp, game, draws / (records * each))
        steps = xp.minimum(draws // (8 * block), MAX_STEPS) * has_peaks(game)
        moves = (stride + (rounds + 1) // ONWARD) * each + rounds + 2
        total = records * moves + block * (2 + 2 * rounds + 2 * steps + runs)
        if looks_ahead(policy):
            total += effort.lanes * game.num_actions * Quadrature.of(game, policy.model.width).count
        counts = (xp.asarray(x).astype(np.int32) for x in (stride, rounds, steps, runs))
        return _Schedule._make([*counts, total])


def cost(game: Game, policy: Any, effort: Effort) -> int:
    """The simulator calls of an audit."""
    return int(_Schedule.of(np, game, policy, effort).transitions)


def audit(
    seed: Seed,
    game: Game,
    value: Value,
    policy: Any,
    effort: Effort,
    suspicion: Callable[[Visited], Any] | None = None,
) -> Findings:
    """Audit a value and a policy. It works under `jit` and `vmap`, and has no gradient.

    On the host, `suspicion` may score states by the residual that the fit expects there.
    """
    inputs = game, value, policy, effort.draws
    if not is_concrete((seed, inputs)) or rules.holds_key(game):
        return _traced(seed, *jax.lax.stop_gradient(inputs), effort.lanes)
    with np.errstate(all="ignore"):  # a state that is not live may give anything
        return _audit(Prober.of(np, seed, game, value, policy), game, policy, effort, suspicion)


@functools.partial(jax.jit, static_argnums=5)
def _traced(
    seed: Seed, game: Game, value: Value, policy: Any, draws: Array, lanes: int
) -> Findings:
    return _audit(
        Prober.of(jnp, seed, game, value, policy), game, policy, Effort(draws, lanes), None
    )


def _audit(prober: Prober, game: Game, policy: Any, effort: Effort, suspicion: Any) -> Findings:
    xp, size = prober.xp, effort.lanes // (REPLICATES * effort.focus)
    schedule = _Schedule.of(xp, game, policy, effort)
    nowhere = Place.nowhere(xp, game, effort.walkers)
    walked, episode, _ = prober.walk(0, nowhere, schedule.stride, np.True_)
    fresh = prober.walk(1, nowhere, np.int32(0), np.False_).visited
    decay = xp.asarray(1 - game.discount, jnp.result_type(float))
    frame = _frame(xp, batch.concatenate([walked, fresh], xp))
    # A policy that looks ahead is too dear to ask at every state.
    setting = Setting(frame, decay, np.int32(1), np.bool_(not looks_ahead(policy)))
    suspects, box = screen(prober, setting, walked, schedule.rounds, size // 2, suspicion)
    if has_peaks(game):
        peaks = find_peaks(
            prober,
            lambda states, seeds: glance(prober, setting, states, seeds)[0],
            batch.take(suspects, slice(size // 8)),
            _some(xp, fresh, fresh.start, 2 * effort.lanes).states,
            schedule.steps,
        )
        parts = (batch.take(suspects, x) for x in (slice(size // 8), slice(size // 4, None)))
        suspects = batch.concatenate([peaks, *parts], xp)
    random = [_some(xp, fresh, fresh.start, size // 4), _some(xp, walked, True, size // 4)]
    visited = batch.concatenate([*random, suspects], xp)
    sample, values = _measure_closely(prober, game, setting, visited, schedule.runs, effort)

    # The audited states can form cycles where the game cannot, so its episodes limit the horizon.
    discount = xp.minimum(game.discount, 1 - xp.maximum(0.25 / episode, LEAST_DECAY))
    # The residuals of endless play say nothing at discount 1, so it is charged for its value.
    charge = xp.where(xp.isinf(episode) & (decay < LEAST_DECAY), LEAST_DECAY * values, 0)
    sample = sample._replace(residuals=sample.residuals - charge[:, None, None])
    verdict = weigh(sample, discount) if xp is np else _weigh_on_host(sample, discount)
    # If play is still moving outwards when the walks end, the value beyond is anyone's guess.
    drifts = xp.isinf(episode) & _drifting(xp, frame, walked)
    span = xp.ptp(xp.where(visited.live & visited.usual, values, values[0]))
    unseen = xp.where(drifts, span * (1 - decay) ** (RECORDS * schedule.stride), 0)
    error, shortfall = (xp.minimum(x + unseen, 2 * game.value_bound) for x in verdict[:2])
    # Likewise a value that is too high has no residual if play can idle; only a policy shows it.
    error = xp.where(decay < LEAST_DECAY, xp.maximum(error, shortfall), error)
    verdict = verdict._replace(error=error, shortfall=shortfall)
    width = REPLICATES * effort.focus * schedule.runs * run_length(game)
    covered = with_margin(xp, box)
    return Findings(verdict, visited, covered, unseen, effort.draws, width, schedule.transitions)


def _frame(xp: Any, visited: Visited) -> Frame:
    def moments(among: Any) -> tuple[Any, Any]:
        weights = (among & visited.live)[:, None]
        x, count = xp.where(weights, visited.features, 0), xp.maximum(weights.sum(), 1)
        mean = x.sum(0) / count
        return mean, xp.where(weights, abs(x - mean[None]), 0).sum(0) / count

    # The starts set the scale, unless they agree on a feature.
    centre, scale = moments(visited.start)
    for among in visited.usual, visited.reach > 0.01:
        mean, spread = moments(among)
        flat = scale <= 1e-4 * abs(centre)
        centre, scale = xp.where(flat, mean, centre), xp.where(flat, spread, scale)
    scale = xp.where(scale <= 1e-4 * abs(centre), xp.maximum(abs(centre), 1), 1.25 * scale)
    return Frame(*(x.astype(visited.features.dtype) for x in (centre, scale)))


def _drifting(xp: Any, frame: Frame, walked: Visited) -> Any:
    """Whether the policy's walkers get much farther out in the second half of their walk, or a
    little farther in every eighth of it."""
    places = xp.where((walked.live & walked.usual)[:, None], frame.place(walked.features), 0)
    farthest = xp.concatenate([places, -places], 1).reshape(8, -1, 2 * places.shape[1]).max(1)
    leaps = farthest[4:].max(0) > 1.25 * farthest[:4].max(0) + 0.25
    return (leaps | (xp.diff(farthest, axis=0) > 0).all(0)).any()


def _some(xp: Any, visited: Visited, among: Any, count: int) -> Visited:
    """`count` of the live states, spread over the walkers and their records."""
    total = len(visited.live)
    shuffled = xp.arange(total) * (int(0.618 * total) | 1) % total
    wanted = (visited.live & among)[shuffled]
    order = shuffled[xp.argsort(~wanted, stable=True)]
    return batch.take(visited, order[xp.arange(count) % xp.maximum(wanted.sum(), 1)])


def _measure_closely(
    prober: Prober, game: Game, setting: Setting, visited: Visited, runs: Any, effort: Effort
) -> tuple[Sample, Any]:
    """The sample for `weigh`, and the values [G].

    Each of G states has REPLICATES lattices of draws, each shared among `focus` lanes.
    """
    xp, size, exact = prober.xp, len(visited.live), bool(exact_outcomes(game))
    lanes, lattices = xp.arange(effort.lanes, dtype=np.int32), REPLICATES * size
    states = batch.take(visited.states, lanes % size)
    seeds = batch.take(prober.seeds(2, 0, lattices), lanes % lattices)
    total = runs * np.int32(effort.focus)
    # Each lattice starts at another run, or the first successors would share a few quantiles.
    offsets = (lanes % lattices * 0.618034 % 1 * total).astype(np.int32) + lanes // lattices

    def run(index: Any, radius: Any, asks: bool) -> Measured:
        probes = Probes(states, seeds, (offsets + index * effort.focus) % total, radius)
        now = setting._replace(runs=total, asks=np.bool_(asks))
        return prober.measure(now, probes)

    def by_state(x: Any) -> Any:  # [lanes, ...] as [lanes of one state, G, ...]
        return x.reshape(-1, size, *x.shape[1:])

    # Two lanes' first successors stand for the rest, but for those that stray far beyond them.
    first, kept = (
        run(np.int32(0), xp.full(len(lanes), np.inf, setting.decay.dtype), True),
        2 - exact,
    )
    radius = (1.5 * by_state(first.distance)[:kept].max(0) + 1)[lanes % size]

    def add(index: Any, sums: Any) -> Any:
        seen, (residuals, strays, far) = run(index, radius, False), sums
        far = batch.choose(xp, seen.distance > far[1], (seen.farthest, seen.distance), far)
        return residuals + seen.residuals, strays + seen.stray_weights, far

    start = first.residuals.astype(float), first.stray_weights, (first.farthest, first.distance)
    residuals, strays, (farthest, distance) = prober.repeat(1, runs, add, start)
    rows = by_state(distance).argmax(0) * size + xp.arange(size)
    farthest = batch.take(farthest, xp.tile(rows, 2 * len(lanes) // size))  # as `look` compiled
    _, features, side = batch.take(prober.look(farthest), slice(size))
    stray = Edges(
        by_state(strays).sum(0)[..., None] * kept / (REPLICATES * runs * effort.focus),
        xp.zeros((size, 1, 1), bool),
        side[:, None, None],
        setting.frame.place(features)[:, None, None],
    )

    def joined(near: Any, far: Any) -> Any:
        far = xp.broadcast_to(far, (size, game.num_actions, 1, *near.shape[3:]))
        return xp.concatenate([*by_state(near)[:kept], far], 2)

    estimates = residuals.reshape(effort.focus, REPLICATES, size, -1)
    sample = Sample(
        visited._replace(states=None, features=setting.frame.place(visited.features)),
        xp.arange(size) >= size // 2,
        xp.where(visited.usual & (game.noise is None), visited.reach, 0),
        first.maximizer[:size],
        first.legal[:size],
        first.chances[:size],
        (estimates[0] if exact else estimates.sum(0)).swapaxes(0, 1),
        jax.tree.map(joined, first.edges, stray),
    )
    return sample, first.value[:size]


def _weigh_on_host(sample: Sample, discount: Array) -> Verdict:
    dtype, size = jnp.result_type(float), len(sample.suspect)
    shapes = Verdict(*(jax.ShapeDtypeStruct(x, dtype) for x in 3 * [()] + 3 * [(size,)]))

    def call(sample: Sample, discount: Any) -> Verdict:
        return Verdict(*(np.asarray(x, dtype) for x in weigh(sample, discount)))

    return jax.pure_callback(call, shapes, sample, discount, vmap_method="sequential")
