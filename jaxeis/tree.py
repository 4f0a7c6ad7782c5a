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

from . import backup, rules
from .core import Game, State
from .fusion import made_whole
from .noise import Choice
from .seeds import Seed, pick

PRIOR, VISITS, MEAN, EXIT = range(4)  # an edge's fields
LEAF, PROVEN = -1, -2  # the `next` of a node that is never expanded
MAX_NODES = 2**24  # indices are stored as floats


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


class Tree(NamedTuple):
    """N nodes for each of B roots, with A actions of K outcome slots. Node 0 is the root.

    An entry's exit is the node at which a simulation through it leaves the tree: 0 if it has no
    child yet, and negated if the child's value is proven.

    Attributes:
        rows: [N, B, A + 2, 4], the edges and then the `Facts`, so that one read gets them all.
            An illegal action's prior is 0.
        exits: [N, B, A * K]; None if K is 1, as the edges then hold them.
        states: [N, B].
    """

    rows: Array
    exits: Array | None
    states: State


def unpack(rows: Array) -> tuple[Array, Facts]:
    """Rows [..., A + 2, 4] as edges [4, A, ...] and facts [...]."""
    fields = [rows[..., k // 4 - 2, k % 4] for k in range(8)]
    facts = Facts(*fields[:4], *(x.astype(jnp.int32) for x in fields[4:]))
    return jnp.moveaxis(rows[..., :-2, :], (-1, -2), (0, 1)), facts


class Climber(NamedTuple):
    """What a child hands to its parent, each [B]."""

    node: Array
    facts: Facts
    value: Array
    exit: Array


class Node(NamedTuple):
    """What a selection rule sees at B nodes, all from the mover's side.

    Attributes:
        prior: [A, B] probabilities, 0 for an illegal action or a proven loss.
        visits, q: [A, B]; q is the mean return, the exact one if proven, or 0 if untried.
        raw: [B], the value function's estimate.
        mean: [B], the mean of that and of every return through the node.
    """

    prior: Array
    visits: Array
    q: Array
    raw: Array
    mean: Array


class Shape(NamedTuple):
    """The static sizes and options of a search's trees."""

    simulations: int
    expansions: int  # for each simulation
    depth: int
    branches: backup.Branches
    redraws_rewards: bool
    proves: bool

    @property
    def nodes(self) -> int:
        return 1 + self.simulations * self.expansions


def proven_losses(game: Game, edges: Array, facts: Facts) -> Array:
    """The actions [A, B] that are proven to give the mover the worst possible return."""
    return (edges[EXIT] < 0) & (facts.sign[None] * edges[MEAN] <= -_bound(game))


def _bound(game: Game) -> Any:
    return game.value_bound * (1 - 1e-6)  # allows for rounding


def widening(visits: Any) -> Any:
    """How many sampled outcomes an edge may have: a power of two near twice the root of visits."""
    return 2 << sum(1 * (visits >= 4**k) for k in range(12))


@jax.custom_batching.custom_vmap
def _deepest(depths: Array) -> Array:
    """`max`, over a caller's `vmap` too. A loop with a batched length would copy the tree."""
    return depths.max()


@_deepest.def_vmap
def _deepest_of_all(_size: int, _batched: Any, depths: Array) -> tuple[Array, bool]:
    return _deepest(depths), False


def read(array: Array, node: Array, *more: Array) -> Array:
    """Each root's entry at its own node [B]."""
    at = array.at[(node, jnp.arange(len(node), dtype=jnp.int32), *more)]
    return at.get(mode="promise_in_bounds", wrap_negative_indices=False)


def write(array: Array, where: Array, value: Array, node: Array, *more: Any) -> Array:
    roots = jnp.arange(node.size, dtype=jnp.int32).reshape(node.shape)
    at = array.at[(jnp.where(where, node, -1), roots, *more)]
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

        Successive visits follow a shifted van der Corput sequence, so outcomes come in their true
        proportions and well spread. Sampled outcomes repeat, so that the tree also gets deeper.
        """
        action, n = action.astype(jnp.int32), visits.astype(jnp.int32)
        if self.slots == 1:
            return action
        n = (n if self.shape.branches.exact else n & (widening(n) - 1)).astype(jnp.uint32)
        bits = range(self.shape.simulations.bit_length())
        turn = self.turns.bits(node) + sum(((n >> k) & 1) << (31 - k) for k in bits)
        u = (turn >> 8).astype(float) / 2**24
        if not self.shape.branches.exact:
            return action * self.slots + (u * self.slots).astype(jnp.int32)
        assert isinstance(self.game.noise, Choice)
        weights = jax.vmap(functools.partial(self.game.noise.weights, self.game))(states, action)
        return action * self.slots + jax.vmap(pick)(weights, u)

    def grow(self, states: State) -> Tree:
        """The finished trees of live roots [B]."""
        root = jnp.zeros(len(self.noise.low), jnp.int32)
        value, sign, prior = self.evaluate(states, root > 0)
        self.context, prior = self.rule._prepare(self.noise, prior)

        def empty(*shape: int, dtype: Any = float) -> Array:
            return jnp.zeros((self.shape.nodes, len(root), *shape), dtype)

        actions = self.game.num_actions
        tree = Tree(
            empty(actions + 2, 4),
            empty(actions * self.slots) if self.slots > 1 else None,
            jax.tree.map(lambda x: empty(*x.shape[1:], dtype=x.dtype), states),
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
        return Tree(rows, tree.exits, states)

    def simulate(self, carry: tuple[Tree, Array, Facts], simulation: Array) -> tuple[Any, None]:
        """One simulation, from the trees and the nodes [B] at which it leaves them."""
        first = 1 + simulation * self.shape.expansions
        tree, leaf, facts = jax.lax.scan(
            lambda carry, new: (self.expand(*carry, new), None),
            carry,
            first + jnp.arange(self.shape.expansions, dtype=jnp.int32),
        )[0]
        closed = (facts.next == PROVEN) & self.shape.proves
        climber = Climber(leaf, facts, facts.raw, jnp.where(closed, -leaf, leaf).astype(float))

        def inside(_: int, carry: Any) -> Any:
            rows, exits, climber = carry
            moves = climber.facts.parent > 0
            grown, above = self.climb(Tree(rows, exits, tree.states), climber, moves, simulation)
            return grown.rows, grown.exits, backup.select(moves, above, climber)

        start = tree.rows, tree.exits, climber
        rows, exits, climber = jax.lax.fori_loop(1, _deepest(facts.depth), inside, start)
        tree, top = self.climb(Tree(rows, exits, tree.states), climber, None, simulation)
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
        return tree, jnp.where(grows, index, node), backup.select(grows, born, facts)

    def climb(
        self, tree: Tree, child: Climber, moves: Any, simulation: Array
    ) -> tuple[Tree, Climber]:
        """Back a child's value up to its parent, and choose the parent's next action.

        `moves` [B] says which roots take part; None means all, with the root as the parent.
        """
        at_root, exits = moves is None, tree.exits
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
        edge = jnp.stack([old[PRIOR], visits, mean, child.exit], 1)
        taken = jnp.arange(self.game.num_actions)[:, None] == action[None]
        edges = made_whole(lambda: jnp.where(taken[None], edge.T[:, None], edges), simulation >= 0)
        seen, best, proven = self.view(edges, facts)
        choice = (
            self.rule._at_root(seen, simulation + 1, self.context)
            if at_root
            else self.rule._inside(seen)
        )
        chosen = backup.select(choice == action, edge, _at(row, choice)).T
        entry, below = self.entry(states, node, choice, chosen[VISITS]), chosen[EXIT]
        if exits is not None:
            exits = write(exits, moves, child.exit, node, child.facts.entry)
            below = read(exits, node, entry)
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
        return Tree(rows, exits, tree.states), Climber(node, facts, value, leaves)
