"""Games that a solver gets wrong unless it looks beyond its own states and draws."""

import operator

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import ndtr

import jaxeis
from jaxeis import Choice, Normal, Uniform, solve
from jaxeis.games import CaseStudy
from jaxeis.quadrature import Quadrature
from jaxeis.seeds import Seed

from . import oracles
from .planted import planted, true_error
from .small import american_put, game_of

slow, first = pytest.mark.slow, operator.itemgetter(0)


def ladder(rungs, way=1, actions=2):
    """Only one action climbs, and any other falls to the foot. Above the top rung it pays 5."""

    def step(x, action, _):
        rung = jnp.floor(way * x)
        climbs = action == rung % actions
        return jnp.where(climbs, x + way, way * 0.5), jnp.where(climbs, 5.0 * (rung >= rungs), 0.1)

    def sample(key):
        return way * jax.random.uniform(key, minval=0.2, maxval=0.8)

    return game_of(step, None, 0.95, actions, sample), way * 0.5, 100 * 0.95**rungs


def drift(speed, discount):
    """V* is (1 - γ) Σ γ^t (x + speed t)."""
    game = game_of(lambda x, *_: (x + speed, (1 - discount) * x), None, discount)
    return game, 0.9, 0.9 + speed * discount / (1 - discount)


def trapdoor(noise, falls):
    """Action 0 pays 1 but may fall to a far state that costs 2e4; action 1 pays a sure 0.5."""

    def step(x, action, draw):
        after = jnp.where((action == 0) & falls(draw) & (x < 9), 300.0, x % 1 / 2)
        return after, jnp.where(x > 9, -2e4, 1 - action / 2)

    return game_of(step, noise), 0.5, 5


def gamble(noise, loss):
    """Action 0 pays 1 less a loss, and action 1 a sure 0.5."""
    return game_of(
        lambda x, a, draw: (0.4 * x + 0.3, jnp.where(a == 0, 1 - loss(draw), 0.5)), noise
    )


def clocked_cells():
    """The features are the cell alone, though play ends at time 12."""

    def step(state, action, u):
        time, cell = state
        return (time + 1, jnp.clip(cell + (u < 0.5) * action, 0, 4)), 1.0

    def sample(key):
        return tuple(jax.random.randint(key, (2,), 0, jnp.array([12, 5])))

    game = game_of(
        step, Uniform(), 1, 2, sample, terminal=lambda s: s[0] >= 12, features=lambda s: s[1]
    )
    return game, (3, 2), 9


def slow_ending():
    game = game_of(
        lambda x, _, u: (jnp.where(u < 0.001, 2.0, x / 2), 1.0),
        Uniform(),
        0.99,
        terminal=lambda x: x > 1,
    )
    return game, 0.5, 1 / (1 - 0.99 * 0.999)


def long_corridor(toll=0.0):
    """About 4,000 moves, each of which costs 0.001, at discount 1. One takes a toll."""

    def step(x, *_):
        return x + 2.0**-12, -(2.0**-10) - toll * (abs(x - 0.6) < 2.0**-13)

    def sample(key):
        return 0.01 * jax.random.uniform(key)

    return (
        game_of(step, None, 1, 1, sample, terminal=lambda x: x >= 1),
        2.0**-8,
        -4 + 2.0**-6 - toll,
    )


def house_sale():
    """Each offer costs 1 and is uniform up to 100. Play starts with none, far from the kink."""

    def step(x, action, u):
        return jnp.where(action == 1, -1.0, 100 * u), jnp.where(action == 1, x, -1.0)

    game = game_of(step, Uniform(), 1, 2, lambda key: 0.0, terminal=lambda x: x < 0)
    return game, 0.0, 100 - 200**0.5


MANY = np.append(np.full(999, (1 - 1e-6) / 999), 1e-6)
RIGHT = {
    "ladder": lambda: ladder(6),
    "far trapdoor": lambda: trapdoor(Choice([1 - 1e-4, 1e-4]), lambda k: k == 1),
    "low tail": lambda: (gamble(Uniform(), lambda u: 1e6 * (u < 1e-6)), 0.5, 5),
    "house sale": house_sale,
    "tall ladder": lambda: ladder(25, -1, 4),
    "drift": lambda: drift(0.001, 0.999),
    "trapdoor in a tail": lambda: trapdoor(Normal(), lambda z: z > 3.7),
    "high tail": lambda: (gamble(Normal(), lambda z: 1e7 * (z > 5.2)), 0.5, 5),
    "tail of one coordinate": lambda: (gamble(Normal(3), lambda z: 1e6 * (z[2] < -4.7)), 0.5, 5),
    "one of many outcomes": lambda: (gamble(Choice(MANY), lambda k: 1e6 * (k == 999)), 0.5, 5),
    "features without the clock": clocked_cells,
    "slow ending": slow_ending,
    "long corridor": long_corridor,
    "sticky bump": lambda: (
        game_of(lambda x, *_: (x, 0.02 * jnp.exp(-(((x - 0.61) / 0.002) ** 2))), None, 0.99),
        0.61,
        2,
    ),
}


@pytest.mark.parametrize(
    "name", [*list(RIGHT)[:4], *(pytest.param(x, marks=slow) for x in list(RIGHT)[4:])]
)
def test_the_value_is_right_and_the_error_covers_it(key, name):
    game, state, right = RIGHT[name]()
    solution = solve(key, game, budget=2e7 if name in list(RIGHT)[:4] else 1e8)
    assert abs(solution.value(state) - right) <= min(solution.error + 1e-5 * abs(right), 0.011)


@slow
def test_a_narrow_reward_that_every_state_can_reach(key):
    solution = solve(key, game_of(lambda x, _, u: (u, 50.0 * (abs(x - 0.777) < 0.001)), Uniform()))
    assert abs(solution.value(0.2) - 0.9) <= min(solution.error, 0.03)


@slow
def test_a_narrow_toll_far_from_the_starts_counts(key):
    game, state, right = long_corridor(toll=1.0)
    solution = solve(key, game)
    assert abs(solution.value(state) - right) <= solution.error


@slow
def test_a_key_in_the_state_is_named_by_solve_and_audited_in_eis(key):
    def sample(key):
        return jax.random.uniform(key), key

    game = game_of(lambda s, *_: ((s[0] / 2, s[1]), s[0]), None, 0.5, 1, sample, features=first)
    with pytest.raises(TypeError, match="hold a PRNG key"):
        solve(key, game)
    solution = jaxeis.EIS().run(key, game, 12)
    assert abs(solution.value((0.6, key)) - 0.8) <= solution.error + 1e-6 <= 0.05


@slow
def test_a_peak_that_no_sample_hits_counts_in_the_error(key):
    def step(x, *_):
        return x, jnp.exp(-((x - 0.3) ** 2).sum() / (2 * 0.1**2))

    game = game_of(step, None, 0.5, 1, lambda key: jax.random.uniform(key, (8,)))
    loop = jaxeis.EIS(regressor=jaxeis.Neural(hidden=(4,)))
    assert 2 <= loop.solution(key, game, loop.init(key, game)).error <= 4  # its value is still 0


@slow
def test_a_drift_that_outlasts_the_walks_counts_in_the_error(key):
    game, state, right = drift(2e-5, 0.99998)
    solution = solve(key, game)
    assert abs(solution.value(state) - right) <= solution.error


@slow
@pytest.mark.parametrize(
    ("noise", "loss", "best"),
    [
        (Normal(), lambda z: 300.0 * (z < -5), 0),
        (Normal(), lambda z: 300.0 * (z > 5), 0),
        (Uniform(), lambda u: 1e3 * (abs(u - 0.3) < 5e-4), 1),
    ],
)
def test_the_policy_sees_what_the_value_saw(key, noise, loss, best):
    assert (solve(key, gamble(noise, loss)).action(np.linspace(0, 1, 99)) == best).all()


def free_wait(noise):
    """At discount 1, action 0 waits for nothing. Action 1 advances, and reaching 1 pays 1."""

    def step(x, action, z):
        after = x + action * (0.1 if z is None else 0.1 + 0.01 * z)
        return after, 1.0 * (after >= 1)

    return game_of(step, noise, 1, terminal=lambda x: x >= 1)


@pytest.mark.parametrize("noise", [None, pytest.param(Normal(), marks=slow)], ids=str)
def test_a_policy_does_not_wait_for_ever_at_discount_one(key, noise):
    game = free_wait(noise)
    solution = solve(key, game, budget=1e7)
    assert solution.converged and jaxeis.play(key, game, solution).mean == 1
    waiting = jaxeis.estimate_error(key, game, solution.value, lambda x: 0)[0]
    assert 1 <= waiting <= 2


@slow
def test_a_free_wait_does_not_hide_a_wrong_value(key):
    """Bold play in a casino with odds of 0.4 is optimal (Dubins and Savage); staking 0 is free."""

    def step(x, action, won):
        after = x + (2 * won - 1) * action / 2 * jnp.minimum(x, 1 - x)
        return after, 1.0 * (after >= 1)

    def bold(x, moves=40):
        later = bold(2 * x % 1, moves - 1) if moves else 0
        return np.where(x < 0.5, 0.4 * later, 0.4 + 0.6 * later)

    game = game_of(step, Choice([0.6, 0.4]), 1, 3, terminal=lambda x: (x <= 0) | (x >= 1))
    solution, x = solve(key, game, budget=2e7), np.linspace(0.001, 0.999, 999)
    assert abs(solution.value(x) - bold(x)).max() <= min(solution.error, 0.01)
    assert jaxeis.play(key, game, solution, episodes=4096).mean == pytest.approx(0.4, abs=0.03)


def test_a_state_far_outside_has_no_value_but_has_a_policy_and_can_be_a_leaf(key):
    game = game_of(lambda x, action, _: (x / 2, x + action))
    solution, loop = solve(key, game, budget=1e6), jaxeis.EIS().run(key, game, 2)
    assert np.isnan([solution.value([-3.0, 4.0]), loop.value([-3.0, 4.0])]).all()
    assert solution.value(0.5) == pytest.approx(10 + 0.5 / 0.55, abs=0.01)
    assert solution.action(4.0) == 1
    assert np.isfinite(jaxeis.SparseSampling(1)(key, game, solution.value, 8.0).value)


@slow
def test_a_node_that_play_cannot_reach_may_be_nan(key):
    def step(x, action, _):
        return x / 2, jnp.sqrt(1.01 - x.sum())

    def triangle(key):
        return jax.random.dirichlet(key, jnp.ones(3))[:2]

    solution = solve(key, game_of(step, None, 0.5, 1, triangle), budget=1e7)
    right = sum(0.5**t * np.sqrt(1.01 - 0.5 * 0.5**t) for t in range(40))
    assert solution.value([0.2, 0.3]) == pytest.approx(right, abs=0.01)


def test_a_rare_nan_names_its_state(key):
    game = game_of(lambda x, *_: (x / 2, jnp.where(abs(x - 0.7123) < 2e-5, jnp.nan, 1)))
    with pytest.raises(ValueError, match=r"0\.712"):
        solution = solve(key, game)
        raise ValueError(solution.message if np.isnan(solution.error) else "")


@slow
def test_frozen_lake(foreign, key):
    if "FrozenLake-misc" not in gymnax.registered_envs:
        pytest.skip("this gymnax has no FrozenLake")
    game = jaxeis.from_gymnax(*gymnax.make("FrozenLake-misc"))
    solution = solve(key, game)
    assert abs(solution.value(game.initial_state(key)) - 0.542026) <= 0.003
    assert solution.converged


@slow
def test_the_american_put(key):
    solution, prices = solve(key, american_put()), np.linspace(20, 60, 4001)
    optimal = oracles.american_put(prices)
    assert optimal[0, 1600] == pytest.approx(4.478, abs=5e-4)
    found = solution.value(tuple(np.meshgrid(np.arange(51), prices, indexing="ij")))
    assert abs(found - optimal).max() <= solution.error <= 0.01 and solution.converged


@pytest.mark.parametrize(
    "form",
    [
        (3, 1, "none", 1),
        (10, 1, "normal", 2),
        pytest.param((14, 2, "choice", 2), marks=slow),
        pytest.param((19, 2, "key", 1), marks=slow),
        pytest.param((22, 3, "uniform", 1), marks=slow),
        pytest.param((31, 6, "normal", 1), marks=slow),
        pytest.param((33, 8, "none", 2), marks=slow),
    ],
    ids=str,
)
def test_planted_games(key, form):
    game = planted(*form)
    solution = solve(key, game, budget=1e7)
    assert (
        true_error(game, solution.value) <= solution.error <= 5 * true_error(game, solution.value)
    )
    assert solution.transitions <= 1e7


@pytest.mark.parametrize("kind", ["choice", "normal"])
def test_a_planted_value_has_no_residual(key, kind):
    game = planted(4, 2, kind, 2)
    game = game.replace(numbers=game.numbers | {"loss": 0.0})  # too rare for these draws
    states = jax.vmap(game.sample_state)(jax.random.split(key, 8))
    assert abs(jaxeis.bellman_residual(key, game, game.optimal, states, 2**16)).max() < 0.01


@pytest.mark.parametrize("offset", [-0.5, 0.5])
def test_a_residual_is_weighed_by_how_long_play_stays_in_it(key, offset):
    """An offset leaves a residual of a fifth of it everywhere, which five moves add up."""
    solution = solve(key, CaseStudy(), budget=5e6)
    model = solution.value.model
    shifted = solution.value.replace(model=model.replace(values=model.values + offset))
    assert solution.converged and solution.transitions <= 5e6
    assert 0.5 <= jaxeis.estimate_error(key, CaseStudy(), shifted, solution.policy)[0] <= 0.7


def test_converged_takes_ten_million_fresh_draws(key):
    solution = solve(key, CaseStudy(), 0.5)
    assert solution.converged and solution.transitions > 1e7


@slow
def test_the_error_keeps_to_the_value_bound(key):
    game = jaxeis.games.TicTacToe()
    loop = jaxeis.EIS(jaxeis.SparseSampling(1), jaxeis.Neural(steps=2), jaxeis.BoltzmannPlay(64))
    assert 0 < loop.run(key, game, 1).error <= 2


@pytest.mark.parametrize("noise", [Normal(), Normal(4), Uniform(), Uniform(2)], ids=str)
@pytest.mark.parametrize("side", [-1, 1])
def test_weighted_draws_are_unbiased_far_into_both_tails(key, noise, side):
    game, rule = game_of(None, noise), Quadrature(256, False)
    draw = jax.vmap(jax.vmap(lambda *x: rule.draw(game, *x), (None, 0)), (0, None))
    draws, ratios = jax.jit(draw)(Seed.of(key).child(jnp.arange(8192)), jnp.arange(256))
    last, ratios = (
        np.asarray(draws, float).reshape(8192, 256, -1)[..., -1],
        np.asarray(ratios, float),
    )
    for z in 0, 2, 4.75:
        edge = side * z if isinstance(noise, Normal) else ndtr(side * z)
        assert (ratios * (side * (last - edge) > 0)).mean() == pytest.approx(
            ndtr(-z), rel=0.01 + z / 30
        )


def test_the_message_names_no_remedy_that_would_not_help(key):
    def step(x, action, _):
        return x, 1.0 * (x[0] + x[1] > 1)

    game = game_of(step, None, 0.5, 1, lambda key: jax.random.uniform(key, (2,)))
    assert "raise" not in solve(key, game, budget=3e6).message
    assert "raise the budget" in solve(key, CaseStudy(), 1e-5, budget=5e5).message
    huge = game_of(lambda x, *_: (x / 2, 1e7 * jnp.sin(x)))
    assert jax.config.jax_enable_x64 or "rounding" in solve(key, huge, 1e-3, budget=3e6).message
