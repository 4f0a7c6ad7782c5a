"""One tree and one simulate-expand-back-up loop, for every kind of Monte Carlo tree search.

The arrays are node-major and the loops run over the whole batch, so the tree is updated in place
and a simulation's cost does not grow with it. There is no descent either. A node's choice can
change only when a simulation passes through it, so it is made on the way up, along with the node
at which those choices lead out of the tree.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from . import backup, batch, rules
from .chance import Sums, next_outcome, van_der_corput, widening
from .core import Game, State
from .fusion import made_whole
from .noise import Choice
from .seeds import Seed

PRIOR, VISITS, MEAN, EXIT = range(4)  # an edge's fields
LEAF, PROVEN = -1, -2  # the `next` of a node that is never expanded
MAX_NODES = 2**24  # indices are stored as floats
# Leaves are flat while they vary by less than the first of these shares of the rewards that they
# fail to foresee, and not at all above the second. Noise alone gives a share of 1 or more.
FLAT, ROUGH = 0.15, 0.45


class Facts(NamedTuple):
    """A node's own fields, each [B]. Only `next` ever changes."""

    raw: Array  # the value function's estimate
    sign: Array  # the mover's
    reward: Array  # of arriving
    weight: Array  # the chance of arriving
    parent: Array  # -1 for the root and for unused nodes
    entry: Array  # action * K + slot, in the parent
    depth: Array
    next: Array  # the entry to try next


class Outcomes(NamedTuple):
    """What a tree adds when its actions have K > 1 outcome slots.

    Attributes:
        exits: [N, B, A * K]. With one slot, the edges hold them.
        sums: [N, B, A + 1, 6], each edge's `Sums`, and then the node's own terms in its parent's.
        visits: [N, B], the simulations that reached each node.
    """

    exits: Array
    sums: Array
    visits: Array


class Scales(NamedTuple):
    """Counts and sums of squares [B] over a tree's transitions, to tell if its leaves are flat."""

    transitions: Array
    rewards: Array
    errors: Array  # temporal differences
    live: Array  # how many do not end the game
    changes: Array  # of the value function along those, discounted

    def flatness(self) -> Array:
        """[B]: 1 if the leaves have no noise to speak of, falling to 0 if they may have."""
        unforeseen = jnp.minimum(self.rewards, self.errors) / jnp.maximum(self.transitions, 1)
        share = jnp.sqrt(self.changes / jnp.maximum(self.live * unforeseen, 1e-35))
        return jnp.where(share < ROUGH, jnp.minimum((ROUGH - share) / (ROUGH - FLAT), 1), 0)


class Tree(NamedTuple):
    """N nodes for each of B roots, with A actions of K outcome slots. Node 0 is the root.

    An entry's exit is the node at which a simulation through it leaves the tree: 0 if it has no
    child yet, and negated if the child's value is proven.

    Attributes:
        rows: [N, B, A + 2, 4], the edges and then the `Facts`, so that one read gets them all.
            An illegal action's prior is 0.
        outcomes: None if K is 1.
        states: [N, B].
        scales: [5, B], the `Scales`; None if the search does not ask whether its leaves are flat.
    """

    rows: Array
    outcomes: Outcomes | None
    states: State
    scales: Array | None

    def flatness(self) -> Array:
        if self.scales is None:
            return jnp.zeros(self.rows.shape[1])
        return Scales(*self.scales).flatness()


def unpack(rows: Array) -> tuple[Array, Facts]:
    """Rows [..., A + 2, 4] as edges [4, A, ...] and facts [...]."""
    fields = [rows[..., k // 4 - 2, k % 4] for k in range(8)]
    facts = Facts(*fields[:4], *(x.astype(jnp.int32) for x in fields[4:]))
    return jnp.moveaxis(rows[..., :-2, :], (-1, -2), (0, 1)), facts


class Climber(NamedTuple):
    """What a child hands to its parent, each [B]."""

    node: Array
    facts: Facts
    value: Array  # this simulation's return; under a chance node, the mean return
    exit: Array
    expanded: Array


class Node(NamedTuple):
    """What a selection rule sees at B nodes, all from the mover's side.

    Attributes:
        prior: [A, B] probabilities, 0 for an illegal action or a proven loss.
        visits, q: [A, B]; q is the mean return, the exact one if proven, or 0 if untried.
        raw: [B], the value function's estimate.
        mean: [B], the mean of that and of every return through the node.
        flatness: [B], of the leaves, in a tree with chance nodes; else None.
    """

    prior: Array
    visits: Array
    q: Array
    raw: Array
    mean: Array
    flatness: Array | None = None


class Shape(NamedTuple):
    """The static sizes and options of a search's trees."""

    simulations: int
    expansions: int  # for each simulation
    depth: int
    branches: backup.Branches
    proves: bool
    exact_leaves: bool
    plain: bool = False
    least_visits: int = 0  # for each root action
    redraws_rewards: bool = False  # if they alone are random, at every visit
    reward_outcomes: int = 0  # or else the `Choice` outcomes over which to sum each reward

    @property
    def nodes(self) -> int:
        return 1 + self.simulations * self.expansions


def proven_losses(game: Game, edges: Array, facts: Facts) -> Array:
    """The actions [A, B] that are proven to give the mover the worst possible return."""
    return (edges[EXIT] < 0) & (facts.sign[None] * edges[MEAN] <= -_bound(game))


def _bound(game: Game) -> Any:
    return game.value_bound * (1 - 1e-6)  # allows for rounding


@jax.custom_batching.custom_vmap
def _deepest(depths: Array) -> Array:
    """`max`, over a caller's `vmap` too. A loop with a batched length would copy the tree."""
    return depths.max()


@_deepest.def_vmap
def _deepest_of_all(_size: int, _batched: Any, depths: Array) -> tuple[Array, bool]:
    return _deepest(depths), False


def _roots(node: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, node.shape, node.ndim - 1)


def read(array: Array, node: Array, *more: Array) -> Array:
    """Each root's entry at its own node [..., B]."""
    at = array.at[(node, _roots(node), *more)]
    return at.get(mode="promise_in_bounds", wrap_negative_indices=False)


def write(array: Array, where: Array, value: Array, node: Array, *more: Any) -> Array:
    at = array.at[(jnp.where(where, node, -1), _roots(node), *more)]
    return at.set(value, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _at(rows: Array, action: Array) -> Array:
    """The edges [B, 4] of these actions in rows [B, A + 2, 4]."""
    at = rows.at[jnp.arange(len(rows), dtype=jnp.int32), action.astype(jnp.int32)]
    return at.get(mode="promise_in_bounds", wrap_negative_indices=False)


def store(array: Any, index: Any, rows: Any) -> Any:
    """Every root's entry at one node."""
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 0), array, rows
    )


def _with_mean_reward(game: Game, state: State, action: Array, outcomes: int) -> backup.Successor:
    """The one successor of an action whose `Choice` changes only the reward."""
    follow = functools.partial(backup.Branches(outcomes, True).follow, game, state, action)
    every = jax.vmap(follow)(jnp.arange(outcomes, dtype=jnp.int32))
    return batch.take(every, 0)._replace(reward=(every.weight * every.reward).sum(), weight=1.0)


class Grower:
    """Grows the trees of a block of roots. `rule` chooses actions, and nothing else differs."""

    def __init__(self, rule: Any, shape: Shape, seeds: Seed, game: Game, guide: Any) -> None:
        self.rule, self.shape, self.game, self.guide = rule, shape, game, guide
        self.slots = shape.branches.count
        self.draws, self.turns, self.rewards, self.noise = (seeds.child(k) for k in range(4))

    def state(self, states: State, node: Array) -> State:
        return jax.tree.map(lambda x: read(x, node), states)

    def transition(self, states: State, node: Array, entry: Array) -> backup.Successor:
        """The successors [B] at an entry of a node's children. Each slot has one fixed draw."""
        game, branches = self.game, self.shape.branches

        def one(state: State, entry: Array, seed: Seed) -> backup.Successor:
            if self.shape.reward_outcomes:
                return _with_mean_reward(game, state, entry, self.shape.reward_outcomes)
            if self.slots == 1:
                return backup.simulate(game, state, entry, seed)
            draw = branches.draw(game, seed, entry % self.slots)
            return branches.follow(game, state, entry // self.slots, draw)

        # A node's actions share their draws, which sharpens the comparison between them.
        return jax.vmap(one)(states, entry, self.draws.fork(node))

    def evaluate(self, states: State, ended: Array) -> tuple[Array, Array, Array]:
        """Values [B], signs [B] and priors [B, A]."""

        def one(state: State, ended: Array) -> Any:
            (value, logits), legal = self.guide(state), rules.legal(self.game, state)
            prior = jax.nn.softmax(jnp.where(legal, jnp.maximum(logits, -1e9), -backup.WORST))
            value = jnp.where(legal.any() & ~jnp.isnan(prior[0]), value, jnp.nan)
            sign = backup.sign(rules.maximizer(self.game, state)).astype(float)
            return jnp.where(ended, 0, value), sign, jnp.where(legal, jnp.fmax(prior, 1e-30), 0)

        return jax.vmap(one)(states, ended)

    def view(self, edges: Any, facts: Facts) -> tuple[Node, Array, Array]:
        """From edges [4, A, B]: the rule's view; the actions [A, B] that are proven best; and
        whether [B] there are any."""
        prior, visits, q = edges[PRIOR], edges[VISITS], facts.sign[None] * edges[MEAN]
        best, proven = prior < 0, facts.sign == 0
        if self.shape.proves:
            exact, bound = edges[EXIT] < 0, _bound(self.game)
            # An open action could be worth anything up to the bound.
            hope = jnp.where(
                prior == 0, -backup.WORST, jnp.where(exact, q, jnp.fmin(bound, backup.WORST))
            )
            top = hope.max(0)
            best = exact & (hope == top[None])
            proven = best.any(0)
            prior = jnp.where(proven_losses(self.game, edges, facts) & ~best, 0, prior)
        raw = facts.sign * facts.raw
        mean = (raw + (q * visits).sum(0)) / (1 + visits.sum(0))
        return Node(prior, visits, q, raw, mean), best, proven

    def entry(self, states: State, node: Array, action: Array, visits: Array) -> Array:
        """The entries [B] of children for the next visits of these actions.

        Sampled outcomes come well spread, and repeat, so that the tree also gets deeper.
        """
        action, n = action.astype(jnp.int32), visits.astype(jnp.int32)
        if self.slots == 1:
            return action
        most = self.shape.simulations
        if not self.shape.branches.exact:
            u = van_der_corput(self.turns.bits(node), n & (widening(n) - 1), most)
            return action * self.slots + (u * self.slots).astype(jnp.int32)
        assert isinstance(self.game.noise, Choice)
        weights = jax.vmap(functools.partial(rules.chances, self.game))(states, action)
        slot = jax.vmap(next_outcome, (0, 0, 0, None))(self.turns.fork(node), weights, n, most)
        return action * self.slots + slot

    def grow(self, states: State) -> Tree:
        """The finished trees of live roots [B]."""
        root = jnp.zeros(len(self.noise.low), jnp.int32)
        value, sign, prior = self.evaluate(states, root > 0)
        self.context, prior = self.rule._prepare(self.shape, self.noise, prior)

        def empty(*shape: int, dtype: Any = float) -> Array:
            return jnp.zeros((self.shape.nodes, len(root), *shape), dtype)

        actions, shape = self.game.num_actions, self.shape
        sums = empty(actions + 1, len(Sums._fields))
        tree = Tree(
            empty(actions + 2, 4),
            Outcomes(empty(actions * self.slots), sums, empty()) if self.slots > 1 else None,
            jax.tree.map(lambda x: empty(*x.shape[1:], dtype=x.dtype), states),
            None if shape.plain or shape.exact_leaves else jnp.zeros((5, len(root))),
        )
        start = Node(prior.T, 0 * prior.T, 0 * prior.T, sign * value, sign * value)
        entry = self.entry(states, root, self.rule._at_root(start, 0, self.context), root)
        facts = Facts(value, sign, 0 * sign, abs(sign), root - 1, root, root, entry)
        simulations = jnp.arange(self.shape.simulations, dtype=jnp.int32)
        return jax.lax.scan(
            self.simulate, (self.add(tree, 0, states, prior, facts), root, facts), simulations
        )[0][0]

    def add(self, tree: Tree, new: Any, states: State, prior: Array, facts: Facts) -> Tree:
        edges = jnp.where(jnp.arange(4)[None, None] == PRIOR, prior[..., None], 0)
        own = jnp.stack([x.astype(float) for x in facts], 1).reshape(-1, 2, 4)
        rows = jnp.concatenate([edges, own], 1)
        rows, states = store((tree.rows, tree.states), new, (rows, states))
        return tree._replace(rows=rows, states=states)

    def simulate(self, carry: tuple[Tree, Array, Facts], simulation: Array) -> tuple[Any, None]:
        """One simulation, from the trees and the nodes [B] at which it leaves them."""
        first = 1 + simulation * self.shape.expansions
        tree, leaf, facts = jax.lax.scan(
            lambda carry, new: (self.expand(*carry, new), None),
            carry,
            first + jnp.arange(self.shape.expansions, dtype=jnp.int32),
        )[0]
        closed = (facts.next == PROVEN) & self.shape.proves
        exit_ = jnp.where(closed, -leaf, leaf).astype(float)
        climber = Climber(leaf, facts, facts.raw, exit_, leaf < 0)

        def inside(_: int, carry: Any) -> Any:
            rows, outcomes, climber = carry
            moves, now = climber.facts.parent > 0, tree._replace(rows=rows, outcomes=outcomes)
            grown, above = self.climb(now, climber, moves, simulation)
            return grown.rows, grown.outcomes, backup.select(moves, above, climber)

        start = tree.rows, tree.outcomes, climber
        rows, outcomes, climber = jax.lax.fori_loop(1, _deepest(facts.depth), inside, start)
        tree = tree._replace(rows=rows, outcomes=outcomes)
        tree, top = self.climb(tree, climber, None, simulation)
        leaf = abs(top.exit).astype(jnp.int32)
        return (tree, leaf, unpack(read(tree.rows, leaf))[1]), None

    def expand(
        self, tree: Tree, node: Array, facts: Facts, new: Array
    ) -> tuple[Tree, Array, Facts]:
        """Add the child that `node` [B] tries next, if any, at index `new`; and move there."""
        grows, entry, depth = facts.next >= 0, jnp.maximum(facts.next, 0), facts.depth + 1
        after = self.transition(self.state(tree.states, node), node, entry)
        value, sign, prior = self.evaluate(after.state, after.ended)
        index = jnp.full_like(node, new)
        first = self.entry(after.state, index, prior.argmax(1), 0 * index)
        first = jnp.where(after.ended, PROVEN, jnp.where(depth < self.shape.depth, first, LEAF))
        weight, parent = after.weight * abs(sign), jnp.where(grows, node, -1)
        born = Facts(value, sign, after.reward, weight, parent, entry, depth, first)
        tree = self.add(tree, new, after.state, prior, born)
        if tree.scales is not None:
            error = backup.one_step(after.reward, self.game.discount, value) - facts.raw
            live, change = ~after.ended, self.game.discount * (value - facts.raw)
            terms = Scales(grows, after.reward**2, error**2, live, live * change**2)
            tree = tree._replace(scales=tree.scales + jnp.where(grows[None], jnp.stack(terms), 0))
        return tree, jnp.where(grows, index, node), backup.select(grows, born, facts)

    def average(
        self, tree: Tree, child: Climber, moves: Array, simulation: Array
    ) -> tuple[Outcomes, Array]:
        """Renew a child's part in its parent's chance node. Also gives that edge's Q [B]."""
        assert tree.outcomes is not None
        (exits, sums, visits), facts = tree.outcomes, child.facts
        node, action = jnp.maximum(facts.parent, 0), facts.entry // self.slots
        ended = facts.next == PROVEN
        new = jnp.stack(Sums.of(facts.weight, facts.reward, child.value, ended, child.expanded), 1)
        last = jnp.full_like(action, self.game.num_actions)
        places = jnp.stack([node, child.node]), jnp.stack([action, last])

        def renewed() -> Array:
            total, old = read(sums, *places)
            return jnp.stack([total + (new - old), new])

        both = made_whole(renewed, simulation >= 0)  # or XLA would read again, from a copy
        outcomes = Outcomes(
            write(exits, moves, child.exit, node, facts.entry),
            write(sums, moves[None], both, *places),
            write(visits, moves, read(visits, child.node) + 1, child.node),
        )
        return outcomes, Sums(*both[0].T).q(self.game.discount, tree.flatness())

    def climb(
        self, tree: Tree, child: Climber, moves: Any, simulation: Array
    ) -> tuple[Tree, Climber]:
        """Back a child's value up to its parent, and choose the parent's next action.

        `moves` [B] says which roots take part; None means all, with the root as the parent.
        """
        at_root, outcomes = moves is None, tree.outcomes
        node, action = jnp.maximum(child.facts.parent, 0), child.facts.entry // self.slots
        moves = node == 0 if at_root else moves
        states, reward = self.state(tree.states, node), child.facts.reward
        if self.shape.redraws_rewards:
            seeds = self.rewards.child(simulation).fork(node)
            reward = jax.vmap(functools.partial(backup.simulate, self.game))(
                states, action, seeds
            ).reward
        # One read and then one write of the rows: any other order makes XLA copy the tree.
        row = read(tree.rows, node)
        (edges, facts), old = unpack(row), _at(row, action).T
        value, visits = backup.one_step(reward, self.game.discount, child.value), old[VISITS] + 1
        value = jnp.where(old[EXIT] < 0, old[MEAN], value)
        mean = jnp.where(child.exit < 0, value, old[MEAN] + (value - old[MEAN]) / visits)
        if outcomes is not None:
            outcomes, mean = self.average(tree, child, moves, simulation)
        edge = jnp.stack([old[PRIOR], visits, mean, child.exit], 1)
        taken = jnp.arange(self.game.num_actions)[:, None] == action[None]
        edges = made_whole(lambda: jnp.where(taken[None], edge.T[:, None], edges), simulation >= 0)
        seen, best, proven = self.view(edges, facts)
        if outcomes is not None and tree.scales is not None:
            seen = seen._replace(flatness=tree.flatness())
        choice = (
            self.rule._at_root(seen, simulation + 1, self.context)
            if at_root
            else self.rule._inside(seen)
        )
        chosen = backup.select(choice == action, edge, _at(row, choice)).T
        entry, below = self.entry(states, node, choice, chosen[VISITS]), chosen[EXIT]
        if outcomes is not None:
            below = read(outcomes.exits, node, entry)
            # The node's own estimate counts as one return, unless it is flat or above a set depth.
            own = (1 - tree.flatness()) * (self.shape.expansions == 1)
            returns = (edges[VISITS] * edges[MEAN]).sum(0)
            value = (own * facts.raw + returns) / (own + edges[VISITS].sum(0))
        leaves = jnp.where(below != 0, abs(below), node)
        if self.shape.proves and not at_root:
            exact = facts.sign * jnp.where(best, seen.q, -backup.WORST).max(0)
            value, entry = jnp.where(proven, exact, value), jnp.where(proven, PROVEN, entry)
            leaves = jnp.where(proven, -node, leaves)
        last = jnp.stack([x.astype(float) for x in (*facts[4:-1], entry)], 1)
        places = jnp.stack([action, jnp.full_like(action, self.game.num_actions + 1)])
        rows = write(tree.rows, moves[None], jnp.stack([edge, last]), node[None], places)
        if self.shape.redraws_rewards:
            average = child.facts.reward + (reward - child.facts.reward) / visits
            rows = write(rows, moves, average, child.node, self.game.num_actions, 2)
        above = Climber(node, facts, value, leaves, node >= 0)
        return tree._replace(rows=rows, outcomes=outcomes), above
