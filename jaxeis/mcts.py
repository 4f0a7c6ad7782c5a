"""Monte Carlo tree searches. They differ only in how a node chooses its next action."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import backup, batch, rules
from .backup import Branches
from .chance import ROUNDS, widening
from .core import Game, State
from .search import Found, Search, lane_footprint
from .seeds import Seed
from .settle import settle, terms
from .struct import check_count, check_range
from .tree import MAX_NODES, Grower, Node, Shape, unpack

FEW_OUTCOMES = 32  # a `Choice` this small is always weighted exactly
MANY_OUTCOMES = 128  # and one this large is if the budget allows; each node has a slot for each
LEAST_VISITS = 16  # take a root action past each of its first eight sampled outcomes
PER_OUTCOME = 4  # visits after which an outcome's own estimate is only a quarter of its mean return


class _TreeSearch(Search):
    def _shape(self, game: Game) -> Shape:
        raise NotImplementedError

    def _prepare(self, shape: Shape, seeds: Seed, prior: Array) -> tuple[Any, Array]:
        """What `_at_root` needs to know, and the roots' priors [B, A] with any noise."""
        return None, prior

    def _inside(self, node: Node) -> Array:
        """The next actions [B] below the root."""
        raise NotImplementedError

    def _at_root(self, node: Node, simulation: Any, context: Any) -> Array:
        return self._inside(node)

    def _decide(self, node: Node, q: Array, by_q: Array, context: Any) -> tuple[Array, Array]:
        """Scores [A, B] whose best is the action, and the policy [A, B], from the settled q.

        `by_q` [A, B] holds the actions to choose among by q; with none, the search's rule chooses.
        """
        raise NotImplementedError

    def _transitions(self, game: Game) -> int:
        shape = self._shape(game)
        return (shape.nodes - 1) * (shape.reward_outcomes or 1 + shape.redraws_rewards)

    def _blocking(self, game: Game, guide: Any, roots: int) -> tuple[int, int]:
        shape, elements = self._shape(game), lane_footprint(game, guide)
        if shape.nodes > MAX_NODES:
            raise ValueError(
                f"A tree of {shape.nodes:,} nodes is above the limit of {MAX_NODES:,}."
            )
        specs = jax.tree.leaves(rules.state_spec(game))
        edge = 5 + terms(shape)  # floats
        if shape.branches.count > 1:
            edge += shape.branches.count + terms(shape)
        node = sum(x.size * x.dtype.itemsize for x in specs) + 52 + 4 * game.num_actions * edge
        each = shape.nodes * node + 16 * elements * max(1, shape.reward_outcomes)
        # Small blocks wait less for their deepest simulation; large ones suit a network.
        wanted = (
            min(256, 2**23 // max(elements, rules.state_size(game))) if batch.on_cpu() else roots
        )
        memory = min(self.max_bytes // 2, 2**28 if batch.on_cpu() else 2**32)
        block = max(1, min(roots, wanted, memory // each))
        return block, block * each

    def _search(self, seeds: Seed, game: Game, guide: Any, states: State) -> Found:
        shape = self._shape(game)
        rule, *fixed, roots = jax.lax.stop_gradient((self, game, guide, states))
        grower = Grower(rule, shape, seeds, *fixed)
        tree = grower.grow(roots)
        node, best, proven = grower.view(*unpack(tree.rows[0]))
        q, value, trusted, *_ = settle(shape, seeds, game, guide, states, tree, proven)
        node = node._replace(prior=jnp.where(proven[None] & ~best, 0, node.prior))
        open_ = (trusted & (node.prior > 0)).any(0, keepdims=True)  # else all that were tried lose
        trusted = jnp.where(open_, trusted, node.prior == node.prior.max(0, keepdims=True))
        # Among mean returns, the highest is often just the least tried.
        by_q = trusted & ((tree.flatness() > 0.5) | shape.exact_leaves)[None] & (not shape.plain)
        sign = backup.sign(jax.vmap(lambda state: rules.maximizer(game, state))(states))
        scores, policy = self._decide(node, q * sign[None], by_q, grower.context)
        value = jnp.where(jnp.isnan(node.mean), jnp.nan, value)
        return Found(q.T, value, _best(node, scores), policy.T, node.visits.T.astype(jnp.int32))


def _best(node: Node, scores: Array, among: Any = True) -> Array:
    return jnp.where((node.prior > 0) & among, scores, -jnp.inf).argmax(0)


def _best_quickly(node: Node, scores: Array) -> Array:
    """`_best` in steps that vectorise. XLA may compute the scores twice, so their last steps must
    round the same way each time: no products that it could fuse into sums."""
    count, allowed = len(scores), node.prior > 0
    top = ~(scores < jnp.where(allowed, scores, -jnp.inf).max(0, keepdims=True))
    order = jnp.arange(count, dtype=jnp.int32)[:, None] + jnp.where(top, 0, count)
    return jnp.where(allowed, order, 2 * count).min(0) % count


def _unless_starved(node: Node, scores: Array) -> Array:
    """The best actions [B], or those that have less than half of their prior's share of visits.

    With chance and flat leaves, an action's mean return is low until each of its many outcomes has
    been looked past, so a quick, sure reward would starve it for good.
    """
    if node.flatness is not None:
        due = node.prior * (node.flatness * node.visits.sum(0) / 2)[None]
        starved = node.visits + 1 <= due
        scores = jnp.where(starved.any(0, keepdims=True), due - node.visits, scores)
    return _best_quickly(node, scores)


def _randomness(game: Game) -> tuple[bool, bool]:
    """Whether the next state, and whether the reward, can depend on the noise."""
    if game.noise is None:
        return False, False
    state = rules.blank_state(game)

    def varies(part: int) -> bool:
        def outcome(word: Array) -> Any:
            return backup.simulate(game, state, jnp.int32(0), Seed(word, word))[part]

        return rules.varies(outcome, jax.ShapeDtypeStruct((), jnp.uint32))

    return varies(0), varies(1)


def _branches(game: Game, random: bool, visits: int, each: int) -> Branches:
    """For edges with at most `visits`, where every root action can count on `each`."""
    if not random:
        return Branches(1, True)
    exact = Branches.of(game, max(FEW_OUTCOMES, widening(visits), min(each, MANY_OUTCOMES)))
    return exact if exact.exact else Branches(widening(visits), False)


def _least_visits(branches: Branches, each: int) -> int:
    """The visits that a random root action gets before it is judged, if about `each` can be had."""
    outcomes = branches.count if branches.exact else 0
    if 0 < outcomes <= each:  # all of them, and a look past at least half
        return max(min(each, max(LEAST_VISITS, PER_OUTCOME * outcomes)), outcomes + outcomes // 2)
    return min(each, LEAST_VISITS) if ROUNDS * each >= LEAST_VISITS else 0


class FixedDepthMCTS(_TreeSearch):
    """The EIS paper's Algorithm 2, whose error is at most γ^depth ‖V − V*‖ + O(m^−½).

    Each root action gets m simulations. Each goes to the full depth, by the largest mean return
    plus exploration * N(s)^¼ / √N(s, a). Where only the rewards are random, they are drawn
    afresh at every visit, or summed over a `Choice`.

    Attributes:
        depth: Moves from the root to the leaves: the paper's H, plus the root's action.
        simulations: m, for each root action.
        exploration: The bonus, in units of the spread of a node's returns.
        temperature: Of the Boltzmann policy; 0 is greedy.
    """

    depth: int
    simulations: int
    exploration: float = 1.0
    temperature: float = 0.1

    def _validate(self) -> None:
        check_count(self, "depth", "simulations")
        check_range(self, "exploration", "temperature")

    def _shape(self, game: Game) -> Shape:
        moves, pays = _randomness(game)
        branches = _branches(game, moves or pays, self.simulations, self.simulations)
        sizes = self.simulations * game.num_actions, self.depth, self.depth
        if moves or not pays:
            return Shape(*sizes, branches, proves=not moves, exact_leaves=True)
        shape = Shape(*sizes, Branches(1, True), proves=branches.exact, exact_leaves=True)
        if branches.exact:
            return shape._replace(reward_outcomes=branches.count)
        return shape._replace(redraws_rewards=True)

    def _at_root(self, node: Node, simulation: Any, context: Any) -> Array:
        return _best(node, -node.visits)

    def _inside(self, node: Node) -> Array:
        tried = node.visits > 0
        spread = jnp.where(tried, abs(node.q - node.mean[None]), 0).max(0) + abs(
            node.mean - node.raw
        )
        scale = self.exploration * jnp.maximum(2 * spread, 1e-6) * node.visits.sum(0) ** 0.25
        bonus = scale[None] * jax.lax.rsqrt(jnp.maximum(node.visits, 1))
        return _best(node, jnp.where(tried, node.q + bonus, backup.WORST))

    def _decide(self, node: Node, q: Array, by_q: Array, context: Any) -> tuple[Array, Array]:
        return q, jax.vmap(backup.boltzmann, (1, 1, None), 1)(q, node.prior > 0, self.temperature)


class _Guided(_TreeSearch):
    simulations: int
    plain: bool = dataclasses.field(default=False, kw_only=True)
    exact_leaves: bool = dataclasses.field(default=False, kw_only=True, metadata={"since": 2})

    def _shape(self, game: Game) -> Shape:
        random, each = any(_randomness(game)), self.simulations // (2 * game.num_actions)
        branches = _branches(game, random, self.simulations, each)
        least = _least_visits(branches, each) if random else 0
        sizes, proves = (self.simulations, 1, self.simulations + 1), not (random or self.plain)
        return Shape(*sizes, branches, proves, self.exact_leaves, self.plain, least)


class PUCT(_Guided):
    """AlphaZero's search, with MuZero's constants. The policy is the share of visits.

    Attributes:
        simulations: New nodes for each root.
        exploration: The weight of the prior.
        noise: The share of Dirichlet noise in the root's prior; None for none.
        concentration: Of that noise.
        plain: Give mctx's visits, action and value: prove no wins or losses, and always back up
            the mean return.
        exact_leaves: Back up the best action, not the mean return. More accurate with an accurate
            value function, but it climbs on a noisy one.
    """

    exploration: float = 1.25
    noise: float | None = None
    concentration: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["noise"] = self.noise if self.noise is None else self.noise * 1.0

    def _validate(self) -> None:
        check_count(self, "simulations")
        check_range(self, "exploration", "concentration")
        if self.noise is not None:
            check_range(self, "noise", high=1)

    def _prepare(self, shape: Shape, seeds: Seed, prior: Array) -> tuple[Any, Array]:
        if self.noise is None:
            return shape.least_visits, prior

        def dirichlet(key: Array, legal: Array) -> Array:
            logs = jax.random.loggamma(key, self.concentration, legal.shape)
            return backup.boltzmann(logs, legal, 1.0)

        noisy = prior + self.noise * (jax.vmap(dirichlet)(seeds.key(), prior > 0) - prior)
        return shape.least_visits, jnp.where(prior > 0, jnp.maximum(noisy, 1e-30), 0)

    def _inside(self, node: Node) -> Array:
        tried, visits = node.visits > 0, 1 + node.visits.sum(0)
        q = jnp.where(tried, node.q, node.mean[None])
        low, high = jnp.minimum(q.min(0), node.mean), jnp.maximum(q.max(0), node.mean)
        value = jnp.where(tried, q - low[None], 0) / jnp.maximum(high - low, 1e-8)[None]
        weight = jnp.sqrt(visits) * (self.exploration + jnp.log((visits + 19653) / 19652))
        return _unless_starved(node, value + weight[None] * node.prior / (node.visits + 1))

    def _at_root(self, node: Node, simulation: Any, least_visits: Any) -> Array:
        if not least_visits:
            return self._inside(node)
        short = (node.prior > 0) & (node.visits < least_visits)
        return jnp.where(short.any(0), _best(node, -node.visits), self._inside(node))

    def _decide(self, node: Node, q: Array, by_q: Array, context: Any) -> tuple[Array, Array]:
        visits = jnp.where(node.prior > 0, node.visits + 1e-9, 0)
        among = jnp.where(by_q.any(0, keepdims=True), by_q, visits == visits.max(0, keepdims=True))
        return jnp.where(among, q, -backup.WORST), visits / visits.sum(0, keepdims=True)


class GumbelMCTS(_Guided):
    """Sequential halving with completed Q-values (Danihelka et al. 2022); best at small budgets.

    Attributes:
        simulations: New nodes for each root.
        considered: How many root actions the halving starts with.
        noise: The scale of the Gumbel noise at the root; 1 samples from the policy.
        plain: Give mctx's visits, action and value: prove no wins or losses, let actions starve,
            and always back up the mean return.
        exact_leaves: Back up the best action, not the mean return. More accurate with an accurate
            value function, but it climbs on a noisy one.
    """

    considered: int = 16
    noise: float = 0.0

    def _validate(self) -> None:
        check_count(self, "simulations", "considered")
        check_range(self, "noise")

    def _prepare(self, shape: Shape, seeds: Seed, prior: Array) -> tuple[Any, Array]:
        actions = prior.shape[1]
        uniform = jax.vmap(lambda seed: seed.uniform(jnp.arange(actions)), out_axes=1)(seeds)
        base = jnp.log(jnp.maximum(prior.T, 1e-30)) - self.noise * jnp.log(-jnp.log(uniform))
        most = min(self.considered, actions)
        schedules = np.stack(
            [_halving(n, self.simulations, shape.least_visits) for n in range(most + 1)], 1
        )
        return (base, jnp.asarray(schedules, float), (prior > 0).sum(1).clip(max=most)), prior

    def _completed(self, node: Node) -> Array:
        """Q [A, B] with a mixed value for the untried actions, scaled to weigh against logits."""
        tried, visits = node.visits > 0, node.visits.sum(0)
        share = jnp.where(tried, jnp.maximum(node.prior, 1e-30), 0)
        mean = (share * node.q).sum(0) / jnp.maximum(share.sum(0), 1e-35)
        q = jnp.where(tried, node.q, ((node.raw + visits * mean) / (visits + 1))[None])
        low, high = q.min(0), q.max(0)
        scale = 0.1 * (50 + node.visits.max(0)) / jnp.maximum(high - low, 1e-8)
        return (q - high[None]) * scale[None]

    def _improved(self, node: Node) -> Array:
        weights = node.prior * jnp.exp(jnp.maximum(self._completed(node), -50))  # no denormals
        return weights / jnp.maximum(weights.sum(0, keepdims=True), 1e-37)

    def _inside(self, node: Node) -> Array:
        visits = node.visits.sum(0, keepdims=True)
        scores = self._improved(node) - node.visits / (1 + visits)
        if not self.plain:  # one unlucky return would otherwise rule an action out for good
            scores += 2 * (((node.visits + 1) * len(scores)) ** 2 <= visits)
        return _unless_starved(node, scores)

    def _at_root(self, node: Node, simulation: Any, context: Any) -> Array:
        base, schedules, considered = context
        # The nearest count, since a proven loss may have left no action with exactly this one.
        gap = abs(node.visits - schedules[simulation][considered][None] - 0.25)
        gap = jnp.where(node.prior > 0, gap, jnp.inf)
        return _best(node, base + self._completed(node), gap == gap.min(0, keepdims=True))

    def _decide(self, node: Node, q: Array, by_q: Array, context: Any) -> tuple[Array, Array]:
        visits, completed = jnp.where(node.prior > 0, node.visits, -1), self._completed(node)
        most = visits == visits.max(0, keepdims=True)
        logits = jnp.log(jnp.maximum(node.prior, 1e-30)) + completed
        policy = jax.nn.softmax(jnp.where(node.prior > 0, logits, -backup.WORST), 0)
        scores = jnp.where(most, context[0] + completed, -backup.WORST)
        by_q &= self.noise == 0  # with noise, the action must stay a sample of the policy
        best = jnp.where(by_q, q, -backup.WORST)
        return jnp.where(by_q.any(0, keepdims=True), best, scores), policy


def _halving(actions: int, simulations: int, least_visits: int) -> np.ndarray:
    """For each simulation, and one more, the visits that the action to try has had so far."""
    if actions <= 1:
        return np.arange(simulations + 1)
    rounds, left = math.ceil(math.log2(actions)), actions
    widths: list[int] = []  # the actions in each pass
    while sum(widths) <= simulations:
        widths += [left] * max(1, simulations // (rounds * left), least_visits - len(widths))
        left = max(2, left // 2)
    return np.repeat(np.arange(len(widths)), widths)[: simulations + 1]
