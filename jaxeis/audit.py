"""The audit of an approximate solution, from states and draws that its fit never saw.

It walks to wherever play can lead, screens many states with a few draws each, measures the
suspects and some random states with many, and weighs those residuals (see `weigh`). One
algorithm serves the host, where its two programs compile once, and a caller's `jit`.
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
from .backup import preference
from .core import Game
from .functions import Lookahead, Value
from .measure import Frame, Measured, Probes, measure, run_length
from .programs import is_key
from .quadrature import Quadrature, exact_outcomes
from .seeds import Seed
from .struct import is_concrete
from .walk import RECORDS, Visited, calls_per_move, look, look_on_host, walk, walk_on_host
from .weigh import Sample, Verdict, weigh

FULL = 10**7  # draws in an audit that may say "converged"
REPLICATES = 4  # independent estimates of each residual, which give its standard error
SCREENED = 0.3  # the share of the draws that goes to screening, unless expectations are exact
MIN_LANES, MAX_LANES = 256, 2048
MAX_MOVES = 2**16  # of a walker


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


class _Schedule(NamedTuple):
    stride: Any  # of the long walk
    rounds: Any  # of screening, each of two blocks
    runs: Any  # of the close measurement, each of one block
    transitions: Any


def _schedule(xp: Any, game: Game, policy: Any, effort: Effort) -> _Schedule:
    block, exact = effort.lanes * game.num_actions * run_length(game), bool(exact_outcomes(game))
    draws, records = xp.asarray(effort.draws, float), effort.walkers * RECORDS
    rounds = xp.maximum(xp.ceil(draws * (1 if exact else SCREENED) / (2 * block)), 1)
    runs = xp.maximum(xp.ceil(draws * (0 if exact else 1 - SCREENED) / block), 1)
    stride = walking_stride(xp, game, draws / 2 / (records * calls_per_move(game, policy)))
    walked = records * (stride * calls_per_move(game, policy) + rounds + 2)
    asked = 0
    if _looks_ahead(policy):
        asked = effort.lanes * game.num_actions * Quadrature.of(game, policy.model.width).count
    total = walked + asked + block * (2 + 2 * rounds + runs)
    return _Schedule(*(xp.asarray(x).astype(np.int32) for x in (stride, rounds, runs)), total)


def walking_stride(xp: Any, game: Game, affordable: Any) -> Any:
    """Moves between a walker's records: ten horizons in all, and enough to climb far."""
    wanted = xp.clip(10 / xp.maximum(1 - game.discount, 1e-9), 512, MAX_MOVES) / RECORDS
    return xp.floor(xp.maximum(xp.minimum(wanted, affordable), 1))


def cost(game: Game, policy: Any, effort: Effort) -> int:
    """The simulator calls of an audit."""
    return int(_schedule(np, game, policy, effort).transitions)


def _looks_ahead(policy: Any) -> bool:
    return isinstance(getattr(policy, "model", None), Lookahead)


class Findings(NamedTuple):
    """An audit's verdict on the G states that it measured closely.

    Attributes:
        covered: [2, D], the box of features in which the value may be asked for.
        unseen: The part of the error that allows for where play drifts after the walks end.
        width: The draws behind each residual.
    """

    verdict: Verdict
    visited: Visited
    covered: Any
    unseen: Any
    width: Any
    transitions: Any

    @property
    def error(self) -> Any:
        """Of the value, and of what the policy earns."""
        return np.maximum(self.verdict.error, self.verdict.shortfall)


def failure(found: Findings) -> str:
    """Why the error is NaN."""
    index = np.isnan(found.verdict.residual).argmax()
    return (
        f"In state {rules.show_state(found.visited.states, index)}, which play can reach, a reward "
        "or a value is not finite, or no action is legal; mend step, or make the state terminal."
    )


def audit(seed: Seed, game: Game, value: Value, policy: Any, effort: Effort) -> Findings:
    """Audit a value and a policy. It works under `jit` and `vmap`, and has no gradient."""
    inputs = game, value, policy, effort.draws
    if is_concrete((seed, inputs)) and not any(
        map(is_key, jax.tree.leaves(rules.state_spec(game)))
    ):
        return _audit(np, Seed(*map(np.asarray, seed)), game, value, policy, effort)
    return _traced_audit(seed, *jax.lax.stop_gradient(inputs), effort.lanes)


@functools.partial(jax.jit, static_argnums=5)
def _traced_audit(
    seed: Seed, game: Game, value: Value, policy: Any, draws: Array, lanes: int
) -> Findings:
    return _audit(jnp, seed, game, value, policy, Effort(draws, lanes))


_measure_on_host = batch.brief(measure)


class _Tools(NamedTuple):
    """The programs, bound to a solution; on the host they take and give NumPy arrays."""

    xp: Any
    walk: Callable[..., tuple[Visited, Array]]
    measure: Callable[..., Measured]
    look: Callable[..., tuple[Array, Array, Array]]

    @staticmethod
    def of(xp: Any, game: Game, value: Value, policy: Any) -> "_Tools":
        programs: Any = walk, measure, jax.vmap(look, (None, 0))
        bound = [(game, policy), (game, value, policy), (game,)]
        if xp is jnp:
            return _Tools(
                xp, *(functools.partial(f, *x) for f, x in zip(programs, bound, strict=True))
            )

        def on_host(program: Any, fixed: Any) -> Any:
            return lambda *rest: jax.tree.map(np.asarray, program(*fixed, *rest))

        programs = walk_on_host, _measure_on_host, look_on_host
        bound = jax.device_put(jax.device_get(bound))  # on one device, wherever the fit was
        return _Tools(xp, *map(on_host, programs, bound))

    def repeat(self, start: int, stop: Any, step: Callable[[Any, Any], Any], carry: Any) -> Any:
        if self.xp is jnp:
            return jax.lax.fori_loop(start, stop, step, carry)
        with np.errstate(all="ignore"):  # a state that is not live may give anything
            return functools.reduce(lambda x, index: step(index, x), range(start, stop), carry)


class _Suspects(NamedTuple):
    """The states with the highest scores, one from each of some patches of the features."""

    visited: Visited
    scores: Any

    def join(self, xp: Any, frame: Frame, visited: Visited, scores: Any) -> "_Suspects":
        count, group = len(self.scores), 16
        scores = xp.where(visited.live, xp.where(xp.isnan(scores), np.inf, scores), -1)
        tops = scores.reshape(-1, group).argmax(1) + xp.arange(0, len(scores), group)
        visited, scores = batch.concatenate([tuple(self), batch.take((visited, scores), tops)], xp)
        places = xp.arcsinh(xp.nan_to_num(frame.place(visited.features)))
        cells = xp.floor(places * (count ** (1 / places.shape[1]) / 3)).astype(np.int32)
        salts = np.arange(places.shape[1], dtype=np.int32) * 2654 + 1
        patches = ((cells * salts[None]).sum(1) + visited.side * (count // 2)) % count
        order = xp.lexsort((-scores, patches))
        leads = xp.diff(patches[order], prepend=-1) != 0
        # The best of each patch, and then the best of the rest.
        rows = order[xp.lexsort((-scores[order], ~(leads & (scores[order] >= 0))))[:count]]
        return _Suspects(*batch.take((visited, scores), rows))


class _Screening(NamedTuple):
    starts: _Suspects
    others: _Suspects
    strays: _Suspects
    box: Any  # [2, D]


def _audit(xp: Any, seed: Seed, game: Game, value: Value, policy: Any, effort: Effort) -> Findings:
    tools, schedule = _Tools.of(xp, game, value, policy), _schedule(xp, game, policy, effort)
    lanes, size = effort.lanes, effort.lanes // (REPLICATES * effort.focus)
    decay = xp.asarray(1 - game.discount, jnp.result_type(float))

    def stream(purpose: int, index: Any, count: int) -> Seed:
        return seed.child(purpose).child(index * count + xp.arange(count))

    walked, episode = tools.walk(stream(0, 0, effort.walkers), schedule.stride, np.True_)
    fresh = tools.walk(stream(0, 1, effort.walkers), np.int32(0), np.False_)[0]
    frame = _frame(xp, batch.concatenate([walked, fresh], xp))

    def screen(found: _Screening, index: Any, visited: Visited) -> _Screening:
        setting = frame, decay, np.int32(1), np.bool_(not _looks_ahead(policy))
        zeros = xp.zeros(2 * lanes, np.int32)
        probes = Probes(
            visited.states, stream(1, index, 2 * lanes), zeros, zeros.astype(decay.dtype)
        )
        halves = (batch.take(probes, part) for part in (slice(lanes), slice(lanes, None)))
        parts = [tools.measure(setting, half) for half in halves]
        blanked = [x._replace(weights=None, ended=None, sides=None, places=None) for x in parts]
        return _screened(tools, frame, found, visited, batch.concatenate(blanked, xp))

    def none(count: int) -> _Suspects:
        rows = xp.arange(count)
        return _Suspects(batch.take(fresh, rows), xp.full(count, -1, decay.dtype))

    def another(index: Any, found: _Screening) -> _Screening:
        later = tools.walk(stream(0, index + 2, effort.walkers), np.int32(0), np.False_)[0]
        visited = jax.tree.map(lambda a, b: xp.where(index == 0, a, b), walked, later)
        return screen(found, index, visited)

    found = _Screening(none(size // 4), none(size // 8), none(size // 8), likely_box(xp, fresh))
    found = tools.repeat(0, schedule.rounds + 1, another, found)

    random = [_some(xp, fresh, fresh.start, size // 4), _some(xp, walked, True, size // 4)]
    visited = batch.concatenate([*random, *(x.visited for x in found[:3])], xp)
    seeds = stream(2, 0, size * REPLICATES)
    sample, values = _measured_closely(
        tools, game, frame, decay, visited, seeds, schedule.runs, effort
    )
    # The audited states can form cycles where the game cannot, so its episodes limit the horizon.
    discount = xp.minimum(game.discount, 1 - xp.maximum(0.25 / episode, 1e-7))
    verdict = weigh(sample, float(discount)) if xp is np else _weighed_on_host(sample, discount)
    # If play is still moving outwards when the walks end, the value beyond is anyone's guess.
    drifts = xp.isinf(episode) & _drifting(xp, frame, walked)
    span = xp.ptp(xp.where(visited.live & visited.usual, values, values[0]))
    unseen = xp.where(drifts, span * (1 - decay) ** (RECORDS * schedule.stride), 0)
    error, shortfall = (xp.minimum(x + unseen, 2 * game.value_bound) for x in verdict[:2])
    verdict = verdict._replace(error=error, shortfall=shortfall)
    width = REPLICATES * effort.focus * schedule.runs * run_length(game)
    return Findings(
        verdict, visited, with_margin(xp, found.box), unseen, width, schedule.transitions
    )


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
    """Whether the policy's walkers get much farther out in the second half of their walk."""
    distances = abs(
        xp.where((walked.live & walked.usual)[:, None], frame.place(walked.features), 0)
    )
    early, late = distances.reshape(2, -1, distances.shape[1]).max(1)
    return (late > 1.25 * early + 0.25).any()


def _some(xp: Any, visited: Visited, among: Any, count: int) -> Visited:
    """`count` of the live states, spread over the walkers and their records."""
    total = len(visited.live)
    shuffled = xp.arange(total) * (int(0.618 * total) | 1) % total
    wanted = (visited.live & among)[shuffled]
    order = shuffled[xp.argsort(~wanted, stable=True)]
    return batch.take(visited, order[xp.arange(count) % xp.maximum(wanted.sum(), 1)])


def likely_box(xp: Any, visited: Visited) -> Any:
    """The box [2, D] around the states that play is at all likely to come to."""
    likely = (visited.live & (visited.reach > xp.where(visited.usual, 1e-3, 0.05)))[:, None]
    low, high = (xp.where(likely, visited.features, end) for end in (np.inf, -np.inf))
    return xp.stack([low.min(0), high.max(0)])


def with_margin(xp: Any, box: Any) -> Any:
    """A sample's extremes fall short of the true ones. Among many features, as on a board, some
    value is always too rare to have been seen."""
    low, high = box
    margin = (high - low) / 16 + 1e-5 * abs(high)
    if len(low) > 6:
        margin = xp.where((low % 1 == 0) & (high % 1 == 0), high - low + 1, margin)
    return xp.stack([low - margin, high + margin])


def _screened(
    tools: _Tools, frame: Frame, found: _Screening, visited: Visited, seen: Measured
) -> _Screening:
    xp, residuals = tools.xp, tools.xp.where(seen.legal, seen.residuals, 0).T
    best = batch.fold(xp.maximum, preference(residuals, seen.legal.T, seen.maximizer))
    played = batch.fold(xp.add, xp.where(seen.chances.T > 0, seen.chances.T * residuals, 0))
    scores = xp.maximum(abs(best), abs(played)) * visited.reach
    live, features, side = tools.look(seen.farthest)
    no = xp.zeros_like(live)
    strays = Visited(seen.farthest, live & visited.live, features, side, no, 0 * visited.reach, no)
    beyond = seen.distance - batch.fold(xp.maximum, abs(frame.place(visited.features)).T)
    low, high = likely_box(xp, visited)
    return _Screening(
        found.starts.join(xp, frame, visited._replace(live=visited.live & visited.start), scores),
        found.others.join(xp, frame, visited._replace(live=visited.live & ~visited.start), scores),
        found.strays.join(xp, frame, strays, xp.maximum(beyond, 0) * visited.reach),
        xp.stack([xp.minimum(found.box[0], low), xp.maximum(found.box[1], high)]),
    )


def _measured_closely(
    tools: _Tools,
    game: Game,
    frame: Frame,
    decay: Any,
    visited: Visited,
    seeds: Seed,
    runs: Any,
    effort: Effort,
) -> tuple[Sample, Any]:
    """The sample, and the values [G]. Each of G states has REPLICATES lattices of draws, each shared among `focus` lanes."""
    xp, size, lanes = tools.xp, len(visited.live), tools.xp.arange(effort.lanes, dtype=np.int32)
    states, seeds = (
        batch.take(visited.states, lanes % size),
        batch.take(seeds, lanes % len(seeds.low)),
    )

    def run(index: Any, radius: Any, asks: bool) -> Measured:
        probes = Probes(
            states, seeds, lanes // len(visited.live) // REPLICATES * runs + index, radius
        )
        return tools.measure((frame, decay, runs * np.int32(effort.focus), np.bool_(asks)), probes)

    def by_state(x: Any) -> Any:  # [lanes, ...] as [lanes for each state, G, ...]
        return x.reshape(-1, size, *x.shape[1:])

    # The first run's successors stand for the rest, but for those that stray far beyond them.
    first = run(np.int32(0), xp.full(len(lanes), np.inf, decay.dtype), True)
    radius = (1.5 * by_state(first.distance)[:2].max(0) + 1)[lanes % size]

    def add(index: Any, sums: Any) -> Any:
        seen, (residuals, strays, farthest, distance) = (
            run(np.int32(0) + index, radius, False),
            sums,
        )
        farther = seen.distance > distance
        farthest = jax.tree.map(
            lambda new, old: xp.where(farther.reshape(-1, *[1] * (new.ndim - 1)), new, old),
            seen.farthest,
            farthest,
        )
        totals = residuals + seen.residuals, strays + seen.stray_weights
        return *totals, farthest, xp.maximum(distance, seen.distance)

    start = first.residuals.astype(float), first.stray_weights, first.farthest, first.distance
    residuals, strays, farthest, distance = tools.repeat(1, runs, add, start)
    rows = by_state(distance).argmax(0) * size + xp.arange(size)
    _, features, side = batch.take(
        tools.look(batch.take(farthest, rows[xp.arange(2 * len(lanes)) % size])), slice(size)
    )

    def placed(places: Any, sides: Any) -> Any:
        return xp.concatenate([places, sides[..., None].astype(places.dtype)], -1)

    def edges(near: Any, stray: Any) -> Any:
        """Each action's successors [G, A, M, ...]: those of two lanes, and one for the strays."""
        stray = xp.broadcast_to(stray, (*near[:size, :, :1].shape[:3], *near.shape[3:]))
        return xp.concatenate([*by_state(near)[: 1 if exact_outcomes(game) else 2], stray], 2)

    scale = 1 if exact_outcomes(game) else runs * effort.focus / 2  # two runs stand for a lattice
    lattices = residuals.reshape(effort.focus, REPLICATES, size, -1)
    return Sample(
        visited.live,
        visited.start,
        xp.arange(size) >= size // 2,
        visited.reach,
        first.maximizer[:size],
        placed(frame.place(visited.features), visited.side),
        first.legal[:size],
        first.chances[:size],
        (lattices[0] if exact_outcomes(game) else lattices.sum(0)).swapaxes(0, 1),
        edges(first.weights * scale, by_state(strays).sum(0)[..., None] / REPLICATES),
        edges(first.ended, False),
        edges(
            placed(first.places, first.sides), placed(frame.place(features), side)[:, None, None]
        ),
    ), first.value[:size]


def _weighed_on_host(sample: Sample, discount: Array) -> Verdict:
    dtype, size = jnp.result_type(float), len(sample.live)
    shapes = Verdict(*(jax.ShapeDtypeStruct(x, dtype) for x in 3 * [()] + 3 * [(size,)]))

    def call(sample: Sample, discount: Any) -> Verdict:
        verdict = weigh(sample, float(discount))
        return Verdict(*(np.asarray(x, dtype) for x in verdict))

    return jax.pure_callback(call, shapes, sample, discount, vmap_method="sequential")
