"""What every search shares, and sparse sampling."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from . import backup, batch, functions, rules
from .backup import Branches
from .core import Game, Plan, State, overrides
from .freeze import freeze
from .fusion import add_apart
from .seeds import Seed, as_key
from .struct import Struct, check_count, check_range


class Cost(NamedTuple):
    """A search's simulator calls, and an estimate of its working memory on each device."""

    transitions: int
    bytes: int


class Found(NamedTuple):
    """A search's result for a block of B roots, as in `Plan`, before masks and endings."""

    q: Array
    value: Array
    action: Array
    policy: Array
    visits: Array | None = None


class Search(Struct):
    """Called as `search(key, game, value, states, prior=None)`; returns a `Plan`.

    `value` maps one state to the maximizer's value (None: zero), or to a (value, logits) pair.
    `prior` maps one state to logits; a solution's `policy` also serves. Root i's result depends
    only on the key and on i.

    Attributes:
        mesh: Splits the roots over this `jax.sharding.Mesh`.
        max_transitions: A call that needs more simulator calls is refused before it runs.
        max_bytes: The same for working memory.
    """

    mesh: Mesh | None = dataclasses.field(default=None, kw_only=True)
    max_transitions: int = dataclasses.field(default=10**12, kw_only=True)
    max_bytes: int = dataclasses.field(default=2**33, kw_only=True)

    def __post_init__(self) -> None:
        for name in "max_transitions", "max_bytes":  # 1e15 is how people write these
            vars(self)[name] = int(getattr(self, name))

    def __call__(
        self, key: Array, game: Game, value: Any, states: State, prior: Any = None
    ) -> Plan:
        game = freeze(game)
        guide = functions.guide(game, value, prior)
        return _run(self, as_key(key), game, guide, *batch.as_states(game, states))

    def cost(self, game: Game, roots: int = 1, value: Any = None, prior: Any = None) -> Cost:
        """What a call on this many roots would take, without running it."""
        game = freeze(game)
        guide = functions.guide(game, value, prior)
        return Cost(roots * self._transitions(game), self._blocking(game, guide, roots)[1])

    def _transitions(self, game: Game) -> int:
        """Simulator calls for one root."""
        raise NotImplementedError

    def _blocking(self, game: Game, guide: Any, roots: int) -> tuple[int, int]:
        """How many roots to search at once, and the bytes that takes."""
        raise NotImplementedError

    def _search(self, seeds: Seed, game: Game, guide: Any, states: State) -> Found:
        """Search from a block of live roots [B]."""
        raise NotImplementedError

    def _refuse_above(self, limit: str, cost: int, roots: int) -> None:
        if cost > getattr(self, limit):
            raise ValueError(
                f"{type(self).__name__} on {roots:,} roots needs {cost:,} {limit[4:]}, above "
                f"{limit}={getattr(self, limit):,}. Make the search smaller, or raise {limit}."
            )


@functools.partial(jax.jit, static_argnums=5)
def _run(
    search: Search, key: Array, game: Game, guide: Any, states: State, shape: tuple[int, ...]
) -> Plan:
    roots, seed = math.prod(shape), Seed.of(key)
    transitions = roots * search._transitions(game)
    search._refuse_above("max_transitions", transitions, roots)
    block, memory = search._blocking(game, guide, roots)
    search._refuse_above("max_bytes", memory, roots)

    def run_block(
        positions: Array, states: State, search: Search, seed: Seed, game: Game, guide: Any
    ) -> Found:
        ended = jax.vmap(lambda state: rules.terminal(game, state))(states)
        live = states
        if overrides(game, "terminal"):  # a live root stands in, to keep NaN out of gradients
            live = backup.select(ended, batch.take(states, ended.argmin()[None]), states)
        found = search._search(seed.child(positions), game, guide, live)
        return jax.vmap(functools.partial(_conclude, game))(states, ended, found)

    found = batch.map_blocks(
        run_block, states, shape, block, search.mesh, (search, seed, game, guide)
    )
    return Plan(**found._asdict(), transitions=transitions)


def _conclude(game: Game, state: State, ended: Array, found: Found) -> Found:
    legal = rules.legal(game, state)
    q = jnp.where(legal, found.q, -backup.WORST * backup.sign(rules.maximizer(game, state)))
    found = found._replace(q=q, action=found.action.astype(jnp.int32))
    over = jax.tree.map(jnp.zeros_like, found)
    over = over._replace(policy=backup.boltzmann(over.q, legal, 1.0), action=legal.argmax())
    return jax.tree.map(lambda a, b: jnp.where(ended, a.astype(b.dtype), b), over, found)


def lane_footprint(game: Game, guide: Any) -> int:
    """The elements that one transition and its evaluation hold at their widest."""

    def one(arguments: Any) -> Any:
        return guide(backup.simulate(game, *arguments).state)[0]

    word, action = jnp.uint32(0), jnp.int32(0)
    return batch.footprint(one, (rules.state_spec(game), action, Seed(word, word)))


class _Level(NamedTuple):
    """A level's branches, and how many of its draws and actions are handled at once."""

    branches: Branches
    draws: int
    actions: int


class SparseSampling(Search):
    """Depth-limited expectiminimax with `width` successors for each action at each node.

    It is exact on deterministic games, and on `Choice` noise with at most `width` outcomes.
    The tree is streamed, so memory does not grow with it.

    Attributes:
        depth: Moves from the root to the leaves.
        width: Draws for each action: one number, or one for each level, root first.
        temperature: Of the Boltzmann policy; 0 is greedy.
        independent: Draw afresh for every transition, as the paper does. By default each root
            and level has one set of stratified draws, which is faster and more accurate.
    """

    depth: int
    width: int | tuple[int, ...] = 32
    temperature: float = 0.1
    independent: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if jnp.iterable(self.width):
            vars(self)["width"] = tuple(map(int, self.width))

    def _validate(self) -> None:
        check_count(self, "depth")
        check_range(self, "temperature")
        if not isinstance(self.width, tuple):
            check_count(self, "width")
        elif len(self.width) != self.depth or min(self.width) < 1:
            raise ValueError(f"width needs {self.depth} positive ints, not {self.width}.")

    def _branches(self, game: Game) -> list[Branches]:
        if isinstance(self.width, tuple):
            return [Branches.of(game, width) for width in self.width]
        return [Branches.of(game, self.width)] * self.depth

    def _transitions(self, game: Game) -> int:
        total = 0
        for branches in reversed(self._branches(game)):
            total = game.num_actions * branches.count * (1 + total)
        return total

    def _levels(self, game: Game, roots: int, lanes: int) -> list[_Level]:
        """Spend the lanes on the deepest levels first; whatever does not fit becomes a loop."""
        levels: list[_Level] = []
        room = lanes // roots
        for branches in reversed(self._branches(game)):
            actions = _largest_divisor(game.num_actions, room)
            room //= actions
            # A running sum over the last draws beats reducing them, unless the lanes go unused.
            above = (game.num_actions * branches.count) ** (self.depth - 1)
            draws = _largest_divisor(branches.count, room if levels else room // (8 * above))
            room //= draws
            levels.insert(0, _Level(branches, draws, actions))
        return levels

    def _blocking(self, game: Game, guide: Any, roots: int) -> tuple[int, int]:
        elements = lane_footprint(game, guide)
        lanes = batch.lanes(elements)
        fewest = max(1, min(roots, 64, lanes // 16))  # enough roots to fill the vector units
        fan = math.prod(level.draws * level.actions for level in self._levels(game, fewest, lanes))
        draws = sum(branches.count for branches in self._branches(game))
        block = max(1, min(roots, lanes // fan, 64 * lanes // draws))
        return block, 4 * elements * block * (4 * fan + draws + self.depth * game.num_actions)

    def _search(self, seeds: Seed, game: Game, guide: Any, states: State) -> Found:
        levels = self._levels(game, batch.size(states), batch.lanes(lane_footprint(game, guide)))
        seeds, nodes = batch.take((seeds, states), None)
        shared = [
            None if self.independent else _shared_draws(game, level.branches, seeds.child(depth))
            for depth, level in enumerate(levels)
        ]
        q = _expand(game, guide, list(zip(levels, shared, strict=True)), nodes, seeds)[:, 0].T

        def conclude(state: State, q: Array) -> Found:
            view = rules.legal(game, state), rules.maximizer(game, state)
            policy = backup.boltzmann(backup.preference(q, *view), view[0], self.temperature)
            return Found(q, backup.best_value(q, *view), backup.best_action(q, *view), policy)

        return jax.vmap(conclude)(states, q)


def _largest_divisor(number: int, most: int) -> int:
    return next(k for k in range(max(1, min(number, most)), 0, -1) if number % k == 0)


def _shared_draws(game: Game, branches: Branches, seeds: Seed) -> Array:
    """Draws [count, 1, 1, R] for seeds [1, R]."""
    index = jnp.arange(branches.count, dtype=jnp.int32).reshape(-1, 1, 1, 1)
    draw = functools.partial(branches.draw, game)
    draws = batch.broadcast_map(draw, 4, batch.take(seeds, (None, None)), index)
    return jax.lax.optimization_barrier(draws)  # or XLA redraws them inside the loops


def _expand(game: Game, guide: Any, levels: list[Any], nodes: State, seeds: Seed) -> Array:
    """Q [A, M, R] at live nodes [M, R]. Roots come last, as that axis vectorises best."""
    (level, shared), *deeper = levels
    branches, shape = level.branches, jax.tree.leaves(nodes)[0].shape[:2]
    lanes = (level.draws, level.actions, *shape)
    nodes, own = batch.take((nodes, seeds), (None, None))

    def child(state: State, action: Array, draw: Any) -> tuple[Any, ...]:
        after = branches.follow(game, state, backup.safe_action(game, state, action), draw)
        return backup.live_state(game, state, after), after.reward, after.ended, after.weight

    def returns(actions: Array, start: Any) -> Array:
        below = seeds
        if shared is None:
            index = (start + jnp.arange(level.draws, dtype=jnp.int32)).reshape(-1, 1, 1, 1)
            number = actions * branches.count + index
            fresh = own.fork(number)
            single = Branches(1, branches.exact)
            draw = functools.partial(single.draw, game)
            draws = batch.broadcast_map(draw, 4, fresh, index * branches.exact)
            below = batch.reshape(own.child(number), 3, (-1,)) if deeper else seeds
        else:
            draws = jax.lax.dynamic_slice_in_dim(shared, start, level.draws)
        states, reward, ended, weight = batch.broadcast_map(child, 4, nodes, actions, draws)
        if deeper:
            value = _value(game, guide, deeper, batch.reshape(states, 3, (-1,)), below)
        else:
            value = batch.broadcast_map(lambda state: guide(state)[0], 4, states)
        returned = backup.one_step(reward, game.discount, value.reshape(lanes), ended)
        return batch.fold(jnp.add, weight * returned)

    def mean(actions: Array) -> Array:
        actions, rounds = actions.reshape(1, -1, 1, 1), branches.count // level.draws
        if rounds == 1:
            return returns(actions, 0)
        starts = jnp.arange(0, branches.count, level.draws, dtype=jnp.int32)

        @jax.checkpoint
        def add(total: Array, start: Array) -> tuple[Array, None]:
            if deeper:
                return total + returns(actions, start), None
            return add_apart(total, lambda: returns(actions, start), start >= 0), None

        return jax.lax.scan(add, jnp.zeros(lanes[1:]), starts)[0]

    actions = jnp.arange(game.num_actions, dtype=jnp.int32).reshape(-1, level.actions)
    if len(actions) == 1:
        return mean(actions)
    return jax.lax.map(jax.checkpoint(mean), actions).reshape(-1, *shape)


def _value(game: Game, guide: Any, levels: list[Any], nodes: State, seeds: Seed) -> Array:
    q = _expand(game, guide, levels, nodes, seeds)
    legal, maximizer = batch.broadcast_map(
        lambda state: (rules.legal(game, state), rules.maximizer(game, state)), 2, nodes
    )
    return backup.best_value(q, jnp.moveaxis(legal, -1, 0), maximizer)
