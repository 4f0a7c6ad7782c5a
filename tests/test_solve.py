import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis
from jaxeis import games, learn, solve

from . import oracles
from .small import Drift


def test_the_oracle_has_the_published_values():
    states = np.array([0.1, 0.5, 1.1, -0.1, -0.5, -1.1])
    expected = [1.15488, 0.70939, 1.88847, 0.99600, 0.45503, 1.49653]
    np.testing.assert_allclose(oracles.case_study()(states), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("discount", "std", "tolerance"),
    [(0.8, 1, 0.01), (0.8, 1, 0.001), (0.95, 0.3, 0.02), (0, 1, 0.01)],
)
def test_case_study(key, discount, std, tolerance):
    solution = solve(key, games.CaseStudy(discount, std), tolerance)
    assert solution.converged and solution.message == "reached the tolerance"
    assert oracles.case_error(solution.value, discount, std) <= solution.error <= tolerance
    if std == 1:
        assert solution.action([0.3, -0.7]).tolist() == [0, 4]


def test_the_budget_holds(key, capsys):
    solution = solve(key, games.CaseStudy(), 1e-5, budget=5e5)
    assert not solution.converged and "budget" in solution.message and solution.transitions <= 5e5
    assert oracles.case_error(solution.value) <= solution.error
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ValueError, match="too small"):
        solve(key, games.CaseStudy(), budget=10)
    with pytest.raises(TypeError, match="use EIS"):
        jax.jit(solve)(key, games.CaseStudy())


def test_the_message_points_at_undeclared_noise(key):
    class Keyed(games.CaseStudy):
        noise = jaxeis.Key()

        def step(self, state, action, noise):
            return super().step(state, action, jax.random.normal(noise))

    assert "Choice, Uniform or Normal" in solve(key, Keyed(), budget=5e5).message


def test_an_unknown_state_has_no_action(key):
    class Shelf(jaxeis.Game):
        discount: float = 0.5
        num_actions = 2
        noise = None
        step = lambda self, s, a, _: (s + a, s)  # noqa: E731
        legal = lambda self, s: s + jnp.arange(2) <= 3  # noqa: E731
        sample_state = lambda self, key: 0  # noqa: E731

    solution = solve(key, Shelf())
    assert solution.action([-1, 0, 3, 9]).tolist() == [-1, 1, 0, -1]
    assert np.isnan(solution.policy([-1, 9])).all()


def test_discretize(key):
    finite = jaxeis.discretize(key, games.CaseStudy(), cells=200, width=256)
    values = jaxeis.value_iteration(finite.game).value(np.arange(finite.game.num_states))
    assert oracles.case_error(finite.value(values)) < 1.5e-3


@pytest.mark.slow
def test_replacement(key):
    solution, x = solve(key, games.Replacement(), 0.2), np.linspace(0, 10, 2001)
    assert abs(solution.value(x) - oracles.replacement(x)).max() <= solution.error <= 0.2
    assert x[solution.action(x).argmax()] == pytest.approx(oracles.THRESHOLD, abs=0.02)


@pytest.mark.slow
def test_showcase_showdown(key):
    game, totals = games.ShowcaseShowdown(), np.linspace(0, 1, 1001)
    solution = solve(key, game, 0.03)
    assert solution.value(game.initial_state(key)) == pytest.approx(0.4249857, abs=0.002)
    actions = solution.action(games.Spins(totals >= 0, 1 - totals, 0 * totals))
    assert totals[actions.argmin()] == pytest.approx(0.5705565, abs=0.005)


@pytest.mark.slow
def test_unbounded_noise(key):
    solution, x = solve(key, Drift(gain=0.9, std=0.5, discount=0.8), 0.1), np.linspace(-1, 1, 41)
    assert (
        abs(solution.value(x) - oracles.linear_quadratic(x, 0.9, 0.5, 0.8)).max()
        <= solution.error
        <= 0.1
    )


def test_discount_one_without_an_end_never_converges(key):
    solution = solve(key, Drift(std=1, discount=1))
    assert not solution.converged and "does not converge" in solution.message


def test_features_on_a_circle(key):
    class Dial(jaxeis.Game):
        discount: float = 0.5
        num_actions = 1
        noise = None

        def step(self, state, action, noise):
            return state + 1, jnp.cos(state)

        def features(self, state):
            return jnp.array([jnp.cos(state), jnp.sin(state)])

        def sample_state(self, key):
            return jax.random.uniform(key, maxval=7)

    solution, x = solve(key, Dial()), np.linspace(0, 7, 99)
    optimal = sum(0.5**t * np.cos(x + t) for t in range(40))
    assert abs(solution.value(x) - optimal).max() <= solution.error <= 0.01


class Wide(jaxeis.Game):
    """Eight features, of which one matters. V* is 4/3 x + 1/2."""

    discount: float = 0.5
    num_actions = 2
    noise = None

    def step(self, state, action, noise):
        return state / 2, state[0] + action / 4

    def sample_state(self, key):
        return jax.random.uniform(key, (8,), minval=-1, maxval=1)


@pytest.mark.slow
def test_many_features_get_a_network(key):
    solution = solve(key, Wide(), 0.2, budget=2e7)
    x = np.random.default_rng(0).uniform(-1, 1, (200, 8))
    assert abs(solution.value(x) - 4 / 3 * x[:, 0] - 0.5).max() <= solution.error <= 0.2
    assert solution.action(x).all() and solution.transitions <= 2e7


@pytest.mark.slow
def test_a_diverging_network_is_rolled_back(key, monkeypatch):
    monkeypatch.setattr(learn, "RATE", 30.0)
    solution = solve(key, Wide(), 0.2, budget=2e7)
    x = np.random.default_rng(0).uniform(-1, 1, (200, 8))
    assert solution.history["error"][0] > 1 and solution.converged
    assert abs(solution.value(x) - 4 / 3 * x[:, 0] - 0.5).max() <= solution.error <= 0.2
