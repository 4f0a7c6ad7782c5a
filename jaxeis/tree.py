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
from .noise import Choice
from .seeds import Seed, pick

PRIOR, VISITS, TOTAL, EXACT = range(4)  # the columns of `Tree.edges`
RAW, SIGN, SUM, REWARD, WEIGHT = range(5)  # of `Tree.nodes`
PARENT, ENTRY, DEPTH, NEXT, EXIT = range(5)  # of `Tree.links`
LEAF, PROVEN = -1, -2  # the `NEXT` of a node that is never expanded


class Tree(NamedTuple):
    """N nodes for each of B roots, with A actions of K outcome slots. Node 0 is the root.

    Attributes:
        edges: [N, B, A, 4]. The prior is 0 for an illegal action. An exact edge's total is its
            return times its visits.
        nodes: [N, B, 5]. The value function's estimate, or the proven value; the mover's sign;
            the sum of the estimate and the returns; the reward and the chance of arriving.
        links: [N, B, 5]. The parent, or -1; the entry in its children; the depth; the entry of
            children to try next; the node at which a simulation from here leaves the tree.
        children: [N, B, A * K]; 0 for none.
        states: [N, B].
    """

    edges: Array
    nodes: Array
    links: Array
    children: Array
    states: State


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


def widening(visits: Any) -> Any:
    """How many sampled outcomes an edge may have: a power of two near twice the root of visits."""
    return 2 << sum(1 * (visits >= 4**k) for k in range(12))


@jax.custom_batching.custom_vmap
def _any(flags: Array) -> Array:
    """`any`, over a caller's `vmap` too. A loop with a batched condition would copy the tree."""
    return flags.any()


@_any.def_vmap
def _any_over_all(_size: int, _batched: Any, flags: Array) -> tuple[Array, bool]:
    return _any(flags), False


def read(array: Array, node: Array, *more: Array) -> Array:
    """Each root's entry at its own node [B]."""
    at = array.at[(node, jnp.arange(len(node), dtype=jnp.int32), *more)]
    return at.get(mode="promise_in_bounds", wrap_negative_indices=False)


def write(array: Array, where: Array, value: Array, node: Array, *more: Any) -> Array:
    at = array.at[(jnp.where(where, node, -1), jnp.arange(len(node), dtype=jnp.int32), *more)]
    return at.set(value, mode="drop", unique_indices=True, wrap_negative_indices=False)


def store(array: Any, index: Any, rows: Any) -> Any:
    """Every root's entry at one node."""
    return jax.tree.map(lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 0), array, rows)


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

    def view(self, edges: Array, nodes: Array) -> tuple[Node, Array, Array]:
        """From rows of edges [B, A, 4] and nodes [B, 5]: the rule's view; the actions [A, B]
        that are proven best; and whether [B] there are any."""
        (prior, visits, total, exact), nodes = edges.T, nodes.T
        sign = nodes[SIGN]
        q = sign[None] * total / jnp.maximum(visits, 1)
        best, proven = prior < 0, sign == 0
        if self.shape.proves:
            known, bound = jnp.where(exact > 0, q, -backup.WORST), self.game.value_bound * (1 - 1e-6)
            top = known.max(0)
            proven = (top >= bound) | ((exact > 0) | (prior == 0)).all(0)
            best = proven[None] & (known == top[None])
            prior = jnp.where((exact > 0) & (q <= -bound) & ~best, 0, prior)
        mean = sign * nodes[SUM] / (1 + visits.sum(0))
        return Node(prior, visits, q, sign * nodes[RAW], mean), best, proven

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

        tree = Tree(
            empty(self.game.num_actions, 4),
            empty(5),
            empty(5, dtype=jnp.int32),
            empty(self.game.num_actions * self.slots, dtype=jnp.int32),
            jax.tree.map(lambda x: empty(*x.shape[1:], dtype=x.dtype), states),
        )
        nodes = jnp.stack([value, sign, value, 0 * sign, abs(sign)], 1)
        start = Node(prior.T, 0 * prior.T, 0 * prior.T, sign * value, sign * value)
        entry = self.entry(states, root, self.rule._at_root(start, 0, self.context), root)
        links = jnp.stack([root - 1, root, root, entry, root], 1)
        tree = self.add(tree, 0, states, prior, nodes, links)
        simulations = jnp.arange(self.shape.simulations, dtype=jnp.int32)
        return jax.lax.scan(lambda tree, n: (self.simulate(tree, n), None), tree, simulations)[0]

    def add(self, tree: Tree, new: Any, states: State, prior: Array, *rows: Array) -> Tree:
        edges = jnp.where(jnp.arange(4)[None, None] == PRIOR, prior[..., None], 0)
        stored = tree.edges, tree.nodes, tree.links, tree.states
        edges, nodes, links, states = store(stored, new, (edges, *rows, states))
        return Tree(edges, nodes, links, tree.children, states)

    def simulate(self, tree: Tree, simulation: Array) -> Tree:
        first = 1 + simulation * self.shape.expansions
        tree, leaf = jax.lax.scan(
            lambda carry, new: (self.expand(*carry, new), None),
            (tree, tree.links[0, :, EXIT]),
            first + jnp.arange(self.shape.expansions, dtype=jnp.int32),
        )[0]
        climber = leaf, read(tree.nodes, leaf)[:, RAW], read(tree.links, leaf)

        def inner(climb: Any) -> Any:
            statistics, climber = climb
            moves = climber[2][:, PARENT] > 0
            grown = Tree(*statistics, tree.children, tree.states)  # type: ignore[call-arg]
            grown, above = self.climb(grown, *climber, moves, simulation, self.rule._inside)
            return grown[:3], backup.select(moves, above, climber)

        statistics, climber = jax.lax.while_loop(
            lambda climb: _any(climb[1][2][:, PARENT] > 0), inner, (tree[:3], climber)
        )

        def at_root(node: Node) -> Array:
            return self.rule._at_root(node, simulation + 1, self.context)

        tree = Tree(*statistics, tree.children, tree.states)  # type: ignore[call-arg]
        return self.climb(tree, *climber, None, simulation, at_root)[0]

    def expand(self, tree: Tree, node: Array, new: Array) -> tuple[Tree, Array]:
        """Add the child that `node` [B] tries next, if any, at index `new`; and move there."""
        link = read(tree.links, node)
        grows, entry, depth = link[:, NEXT] >= 0, jnp.maximum(link[:, NEXT], 0), link[:, DEPTH] + 1
        after = self.transition(self.state(tree.states, node), node, entry)
        value, sign, prior = self.evaluate(after.state, after.ended)
        nodes = jnp.stack([value, sign, value, after.reward, after.weight * abs(sign)], 1)
        index = jnp.full_like(node, new)
        first = self.entry(after.state, index, prior.argmax(1), 0 * index)
        first = jnp.where(after.ended, PROVEN, jnp.where(depth < self.shape.depth, first, LEAF))
        links = jnp.stack([jnp.where(grows, node, -1), entry, depth, first, index], 1)
        tree = self.add(tree, new, after.state, prior, nodes, links)
        children = write(tree.children, grows, index, node, entry)
        return tree._replace(children=children), jnp.where(grows, index, node)

    def climb(
        self, tree: Tree, child: Array, value: Array, link: Array, moves: Any, simulation: Array, choose: Any
    ) -> tuple[Tree, Any]:
        """Back a child's value up to its parent, and choose the parent's next action.

        `moves` [B] says which roots take part; None means all, with the root as the parent.
        """
        at_root, nodes = moves is None, tree.nodes
        moves = jnp.ones_like(child, bool) if at_root else moves
        node, action = jnp.maximum(link[:, PARENT], 0), link[:, ENTRY] // self.slots
        states, edge = self.state(tree.states, node), read(tree.edges, node, action).T
        reward, visits = read(nodes, child)[:, REWARD], edge[VISITS] + 1
        if self.shape.redraws_rewards:
            seeds = self.rewards.child(simulation).fork(node)
            fresh = jax.vmap(functools.partial(backup.simulate, self.game))(states, action, seeds)
            nodes = write(nodes, moves, reward + (fresh.reward - reward) / visits, child, REWARD)
            reward = fresh.reward
        value = backup.one_step(reward, self.game.discount, value)
        exact = (link[:, NEXT] == PROVEN) & self.shape.proves
        total = jnp.where(exact, value * visits, edge[TOTAL] + value)
        edge = jnp.stack([edge[PRIOR], visits, total, exact.astype(float)], 1)
        edges = write(tree.edges, moves, edge, node, action)
        own = nodes[0] if at_root else read(nodes, node)
        own = own.at[:, SUM].add(value)
        seen, best, proven = self.view(edges[0] if at_root else read(edges, node), own)
        action = choose(seen).astype(jnp.int32)
        if self.shape.proves and not at_root:
            exact_value = own[:, SIGN] * jnp.where(best, seen.q, -backup.WORST).max(0)
            value = jnp.where(proven, exact_value, value)
            own = own.at[:, RAW].set(jnp.where(proven, value, own[:, RAW]))
        entry = self.entry(states, node, action, jnp.take_along_axis(seen.visits, action[None], 0)[0])
        below = read(tree.children, node, entry)
        leaves = jnp.where(below > 0, read(tree.links, below)[:, EXIT], node)
        if not at_root:
            entry, leaves = jnp.where(proven, PROVEN, entry), jnp.where(proven, node, leaves)
        link = read(tree.links, node).at[:, NEXT:].set(jnp.stack([entry, leaves], 1))
        nodes, links = write(nodes, moves, own, node), write(tree.links, moves, link, node)
        return tree._replace(edges=edges, nodes=nodes, links=links), (node, value, link)
