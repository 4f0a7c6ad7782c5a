"""Find where play can lead, with walkers that follow the policy, wander, or climb outwards."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import backup, batch, rules
from .core import Game, State, overrides
from .functions import Policy, looks_ahead, policy_chances
from .quadrature import Quadrature
from .seeds import Seed

RECORDS = 32  # states kept from each walker
MIN_MOVES, MAX_MOVES = 512, 2**16  # of a walker; a climber wastes most of its moves
FARTHEST = 1e-9  # the least reach of a state that a climber goes to
WALKING_WIDTH = 4  # draws for a policy that looks ahead; it need only go to the right places


class Visited(NamedTuple):
    """N states.

    Attributes:
        states, live: [N]; `live` is False at an ending, and where features are not finite.
        features: [N, D].
        side: [N], True for a minimizer whom regressors keep apart.
        start: [N], whether it is one of the states that the answer must be good on.
        reach: [N], roughly the discounted chance that some play gets this far.
        usual: [N], whether it was sampled, or play that keeps to the policy came to it.
    """

    states: State
    live: Any
    features: Any
    side: Any
    start: Any
    reach: Any
    usual: Any


class Walk(NamedTuple):
    """`episode` is the moves of the longest, or infinite if episodes do not end. `faulty` says
    that a live state had no legal action, or a reward or feature that was not finite."""

    visited: Visited
    episode: Any
    faulty: Any


class Place(NamedTuple):
    """Where a walker is. `age` counts the moves since its start."""

    state: State
    reach: Any
    age: Any

    @staticmethod
    def nowhere(xp: Any, game: Game, count: int) -> "Place":
        """Origins for walkers that are to start afresh."""
        state = jax.tree.map(lambda x: xp.zeros((count, *x.shape), x.dtype), rules.state_spec(game))
        return Place(state, xp.zeros(count, jnp.result_type(float)), xp.zeros(count, np.int32))

    @staticmethod
    def of(visited: Visited) -> "Place":
        """Origins for walkers that are to go on from the live ones of these."""
        return Place(visited.states, visited.reach, visited.live.astype(np.int32))


class _Walker(NamedTuple):
    here: Place
    summit: Place  # a climber's farthest place
    height: Array
    habit: Array  # the last random action
    over: Array
    longest: Array  # [2]: the moves of the longest episode that ended, and of any episode
    faulty: Array


def calls_per_move(game: Game, policy: Any) -> int:
    """Simulator calls for one move of one walker."""
    return (
        1 + looks_ahead(policy) * game.num_actions * backup.Branches.of(game, WALKING_WIDTH).count
    )


def walking_stride(xp: Any, game: Game, affordable: Any) -> Any:
    """Moves between a walker's records: ten horizons in all, if half of `affordable` allows."""
    wanted = xp.clip(10 / xp.maximum(1 - game.discount, 1e-9), MIN_MOVES, MAX_MOVES) / RECORDS
    return xp.floor(xp.maximum(xp.minimum(wanted, affordable / 2), 1))


def _preferred(game: Game, policy: Any, state: State, seed: Seed) -> Array:
    """The policy's most probable action."""
    if not isinstance(policy, Policy):
        return policy_chances(game, policy, state).argmax().astype(jnp.int32)

    def value(state: State) -> Array:
        return policy.model.model(policy.game, state)[0][0]

    if looks_ahead(policy):
        q = backup.action_values(game, value, state, seed, WALKING_WIDTH)
        scores = q * backup.sign(rules.maximizer(game, state))
    else:
        scores = policy.model(policy.game, state)[1]
    return jnp.where(rules.legal(game, state), scores, -jnp.inf).argmax().astype(jnp.int32)


def walk(
    game: Game, policy: Any, seeds: Seed, origins: Place, stride: Array, guided: Array
) -> Walk:
    """RECORDS states from each of W walkers, one every `stride` moves. A walker goes on from its
    origin, unless that has age 0.

    A quarter of the walkers climb: each tries random actions, and keeps those that take it farther
    along one feature. If `guided`, half follow the policy. The rest mostly repeat a random action.
    Some of those and of the climbers meet boosted noise.

    A stride of 0 gives starts and their successors instead, by turns, under boosted noise.
    """
    brief, count = stride == 0, len(seeds.low)
    lanes, dimensions = np.arange(count, dtype=np.int32), rules.num_features(game)
    follows, climbs = (lanes % 4 < 2) & guided, (lanes % 4 == 3) & ~brief
    boost = jnp.where((lanes % 4 >= 2) & (lanes // 8 % 2 == 1) | brief, 1.0, 0.0)
    axis = (seeds.bits(0)[0] % dimensions + lanes // 16) % dimensions
    outward = (np.arange(dimensions)[None] == axis[:, None]) * (1 - 2 * (lanes // 4 % 2))[:, None]
    lots = 16 + np.arange(game.num_actions)  # the draws that choose a random action

    def height(state: State, outward: Array) -> Array:
        x = rules.features(game, state)
        return jnp.where(jnp.isfinite(x).all(), (x * outward).sum(), jnp.nan)

    def move(walker: _Walker, seed: Seed, wanted: Array, fresh: State, role: Any) -> _Walker:
        (follows, climbs, boost, outward), (state, reach, age) = role, walker.here
        legal = rules.legal(game, state)
        keep = legal[walker.habit] & (seed.uniform(1) < jnp.where(climbs, 0.3, 0.9)) & (age > 0)
        drawn = jnp.where(legal, seed.uniform(lots), -1).argmax().astype(jnp.int32)
        habit = jnp.where(keep, walker.habit, drawn)
        rule = Quadrature(1, False, boost)
        action = jnp.where(follows & legal[wanted], wanted, habit)
        after = rule.follow(game, state, action, rule.draw(game, seed.fork(3), jnp.int32(0)))
        moved = Place(after.state, reach * game.discount * jnp.minimum(after.weight, 1), age + 1)
        begun = Place(fresh, jnp.ones_like(reach), jnp.zeros_like(age))
        here = backup.select(walker.over, begun, moved)
        level, ended = height(here.state, outward), rules.terminal(game, here.state)
        failed = ended | jnp.isnan(level) | ~rules.legal(game, here.state).any()
        higher = walker.over | (~failed & (level >= walker.height) & (here.reach > FARTHEST))
        summit = backup.select(higher, here, walker.summit)
        # A climber may go down a little, as the way up may lie beyond.
        returns = climbs & (failed | (seed.uniform(4) < 0.6))
        # Others start again at random, so that they spread out about as the discount weighs time.
        tired = brief & ~walker.over | (seed.uniform(4) < (1 - game.discount) / 3)
        over = jnp.where(climbs, walker.over & failed, failed | tired)
        ages = jnp.where(climbs, 0, here.age) * jnp.stack([ended, jnp.array(True)])
        return _Walker(
            backup.select(returns, summit, here),
            summit,
            jnp.where(higher, level, walker.height),
            habit,
            over,
            jnp.maximum(walker.longest, ages),
            walker.faulty | (failed & ~ended) | ~(walker.over | jnp.isfinite(after.reward)),
        )

    def choose(states: State, seeds: Seed) -> Array:
        return jax.vmap(functools.partial(_preferred, game, policy))(states, seeds.fork(5))

    def move_all(step: Array, walkers: _Walker) -> _Walker:
        now = seeds.fork(step + 1)
        fresh = rules.from_keys(game, now.fork(7).key())
        if overrides(game, "sample_state") and overrides(game, "initial_state"):
            first = rules.from_keys(game, now.fork(8).key(), initial=True)
            fresh = backup.select(now.uniform(9) < 1 / 8, first, fresh)
        wanted = jax.lax.cond(guided, choose, lambda *_: walkers.habit, walkers.here.state, now)
        return jax.vmap(move)(walkers, now, wanted, fresh, (follows, climbs, boost, outward))

    def record(walkers: _Walker, index: Array) -> tuple[_Walker, Place]:
        moves = jnp.maximum(stride, 1)
        walkers = jax.lax.fori_loop(index * moves, (index + 1) * moves, move_all, walkers)
        return walkers, backup.select(climbs, walkers.summit, walkers.here)

    lowest, zeros = jnp.full(count, -jnp.inf, float), jnp.zeros(count, jnp.int32)
    over, longest = brief | (origins.age == 0), jnp.zeros((count, 2), jnp.int32)
    walkers = _Walker(origins, origins, lowest, zeros, over, longest, zeros > 0)
    walkers, places = jax.lax.scan(record, walkers, jnp.arange(RECORDS, dtype=jnp.int32))
    states, reach, age = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), places)
    live, features, side = jax.vmap(lambda state: look(game, state))(states)
    usual = (age == 0) | jnp.tile(follows, RECORDS)
    ended, longest = walkers.longest.max(0).astype(float)
    visited = Visited(states, live, features, side, age == 0, reach, usual)
    # The longest is known only if it is like those that ended, and well within the walk.
    known = (2 * ended >= longest) & (2 * longest <= RECORDS * stride)
    episode = jnp.where(known, jnp.maximum(longest, 1), jnp.inf)
    return Walk(visited, episode, walkers.faulty.any())


def look(game: Game, state: State) -> tuple[Array, Array, Array]:
    """Whether a state is live, its features [D], and its side."""
    x, side = rules.features(game, state), ~rules.maximizer(game, state) & (rules.sides(game) == 2)
    return ~rules.terminal(game, state) & jnp.isfinite(x).all(), x, side


walk_on_host, look_on_host = batch.brief(walk), batch.brief(jax.vmap(look, (None, 0)))
