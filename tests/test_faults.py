"""Ways in which planners fail in the field, against every search and solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis
from jaxeis.games import Pig

from . import oracles
from .small import Dense, Drift, maze, table

ALL, ZERO = np.arange(6), np.zeros(6)
SEARCHES = {
    "sparse": jaxeis.SparseSampling(3, 6),
    "fixed": jaxeis.FixedDepthMCTS(3, 300),
    "puct": jaxeis.PUCT(1500),
    "gumbel": jaxeis.GumbelMCTS(1500),
}
every_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
LOOP = jaxeis.EIS(
    jaxeis.SparseSampling(1), jaxeis.Grid(6, interpolate=False), jaxeis.UniformStates(64)
)
SOLVERS = {
    name: lambda key, game, s=s: s(key, game, table(ZERO), ALL).value
    for name, s in SEARCHES.items()
}
SOLVERS |= {
    "exact": lambda key, game: jaxeis.value_iteration(game).value(ALL),
    "solve": lambda key, game: jaxeis.solve(key, game).value(ALL),
    "eis": lambda key, game: LOOP.run(key, game, 6).value(ALL),
}
every_solver = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)


@every_solver
def test_values_are_the_maximizers(key, solver):
    game = maze({0: [(1, 1)], 1: [(2, -2), (2, 3)]}, 0.5, minimizers=[1])
    swapped = game.replace(rewards=-game.rewards, movers=~game.movers)
    np.testing.assert_allclose(solver(key, game), [0, -2, 0, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(solver(key, swapped), [0, 2, 0, 0, 0, 0], atol=1e-6)


@every_solver
def test_a_player_may_move_twice(key, solver):
    game = maze({0: [(1, 0)], 1: [(2, 1), (2, 5)], 2: [(3, 1), (3, -1)]}, 1, minimizers=[2])
    assert solver(key, game)[0] == pytest.approx(4)


@every_solver
@pytest.mark.parametrize("bait", [1e6, -1e6, np.nan])
@pytest.mark.parametrize("minimizers", [(), (2,)])
def test_masks_hold_at_every_depth(key, solver, bait, minimizers):
    game = maze({0: [(1, 0)], 1: [(2, 0)], 2: [(3, bait), (3, 1)]}, 1, minimizers, illegal=(2, 0))
    np.testing.assert_allclose(solver(key, game)[:3], 1, atol=1e-6)


@every_search
@pytest.mark.parametrize("leaf", [100, np.nan])
def test_no_leaf_value_after_the_end(key, search, leaf):
    game = maze({0: [(1, 1)]}, 0.9)
    plan = search(key, game, table([0] + [leaf] * 5), ALL)
    np.testing.assert_allclose(plan.value, [1, 0, 0, 0, 0, 0])
    np.testing.assert_allclose(plan.policy.sum(1), 1, rtol=1e-6)


@every_search
def test_gradients_ignore_endings_and_illegal_actions(key, search):
    game = maze({0: [(1, 1)], 1: [(2, np.nan), (2, 4)]}, 0.5, illegal=(1, 0))
    leaves = jnp.array([0, 0] + [np.nan] * 4)

    def value(x):
        scaled = game.replace(rewards=game.rewards + x[0], discount=x[1])
        return search(key, scaled, lambda s: x[2] * leaves[s], ALL).value.sum()

    np.testing.assert_allclose(
        jax.jit(jax.grad(value))(jnp.array([0, 0.5, 1])), [2.5, 4, 0], atol=1e-5
    )


@pytest.mark.parametrize("name", ["sparse", "fixed"])
def test_leaves_are_discounted(key, name):
    plan = SEARCHES[name](key, maze({0: [(0, 0)]}, 0.5), table(ZERO + 1), ALL)
    assert plan.value[0] == pytest.approx(0.5**3)


@pytest.mark.parametrize("search", [jaxeis.PUCT(1), jaxeis.GumbelMCTS(1)])
def test_one_simulation_is_one_discounted_step(key, search):
    assert search(key, maze({0: [(0, 0)]}, 0.5), table(ZERO + 1), 0).value == 0.5


@every_search
def test_trouble_shows_as_nan(key, search):
    stuck = maze({0: [(1, 0)], 1: [(2, 0)]}, 1, illegal=1)
    for game in stuck, maze({0: [(1, 0)], 1: [(2, np.nan)]}, 1):
        assert np.isnan(search(key, game, table(ZERO), ALL).value[:2]).all()


def test_solvers_name_a_malformed_state(key):
    stuck, broken = (
        maze({0: [(1, 0)], 1: [(2, 0)]}, 1, illegal=1),
        maze({3: [(2, 0), (2, np.nan)]}, 1),
    )
    for solver in SOLVERS["exact"], SOLVERS["solve"]:
        with pytest.raises(ValueError, match=r"[Ss]tate 1"):
            solver(key, stuck)
        with pytest.raises(ValueError, match="state 3, action 1"):
            solver(key, broken)
    solution = LOOP.run(key, broken, 3)
    assert np.isnan(solution.error) and not solution.converged


class Coin(jaxeis.Game):
    """Guess a fair coin, twice."""

    num_actions = 2

    def step(self, state, action, key):
        return state + 1, jnp.where(jax.random.bernoulli(key) == action, 1, -1)

    def terminal(self, state):
        return state == 2

    def sample_state(self, key):
        return 0


@pytest.mark.parametrize(
    "search",
    [
        jaxeis.SparseSampling(2, 64),
        jaxeis.FixedDepthMCTS(2, 64),
        jaxeis.PUCT(256),
        jaxeis.GumbelMCTS(256),
    ],
    ids=SEARCHES,
)
@pytest.mark.slow
def test_the_planner_does_not_see_the_future(key, search):
    assert abs(search(key, Coin(), None, [0] * 256).q.mean()) < 0.35  # it would be 1 or 2
    outcome = jaxeis.play(key, Coin(), search)
    assert abs(outcome.mean) < 3 * outcome.standard_error and outcome.ended.all()


@every_search
@pytest.mark.parametrize("seed", range(3))
def test_symmetries_and_batching(key, search, seed):
    game, leaves = Dense(*oracles.random_tables(seed)), np.random.default_rng(seed).normal(size=6)
    plan = search(key, game, table(leaves), ALL)
    swapped = game.replace(rewards=-4 * game.rewards, movers=~game.movers)
    np.testing.assert_allclose(
        search(key, swapped, table(-4 * leaves), ALL).value, -4 * plan.value, atol=0.02
    )
    others = search(key, game, table(leaves), [0, 3, 3, 5, 4, 1])
    np.testing.assert_allclose(others.q[::4], plan.q[::4], atol=1e-6)
    order = np.array([2, 0, 1])
    relabelled = game.replace(
        p=game.p[:, order], rewards=game.rewards[:, order], allowed=game.allowed[:, order]
    )
    other = search(key, relabelled, table(leaves), ALL)
    if isinstance(search, jaxeis.SparseSampling):
        np.testing.assert_allclose(other.q, plan.q[:, order], atol=1e-5)
    np.testing.assert_allclose(other.value, plan.value, atol=0.1)  # ties break by label


@every_search
@pytest.mark.parametrize("seed", range(4))
def test_searches_agree_with_value_iteration(key, search, seed):
    tables = oracles.random_tables(seed, discount=0.3)
    plan = search(key, Dense(*tables), table(ZERO), ALL)
    np.testing.assert_allclose(plan.value, oracles.iterate(tables)[1], atol=0.04)


@pytest.mark.parametrize(
    "search", [jaxeis.SparseSampling(1), jaxeis.PUCT(64, exact_leaves=True)], ids=["sparse", "puct"]
)
def test_piglet(key, search):
    game = Pig(2, (0, 1))
    plan = search(key, game, jaxeis.value_iteration(game).value, game.initial_state(key))
    assert plan.value == pytest.approx(4 / 7, abs=0.02)


@pytest.mark.slow
def test_leaving_the_sampled_region_shows_or_is_corrected(key):
    game, x = Drift(gain=1, push=1), np.linspace(-1, 1, 50)
    optimal = -sum(0.5**t * (x + t) ** 2 for t in range(60))
    for solution in jaxeis.EIS().run(key, game, 20), jaxeis.solve(key, game, 0.05):
        assert abs(solution.value(x) - optimal).max() <= solution.error
    assert solution.converged
