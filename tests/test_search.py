import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis
from jaxeis import SparseSampling, batch
from jaxeis.games import CaseStudy

from . import oracles
from .small import Dense, Drift, table

ALL = np.arange(6)


@pytest.mark.parametrize("seed", range(8))
def test_choice_noise_is_summed_exactly(key, seed):
    tables, leaves = oracles.random_tables(seed), np.random.default_rng(seed).normal(size=6)
    plan = SparseSampling(3, 6, temperature=0.5)(key, Dense(*tables), table(leaves), ALL)
    q, values = oracles.iterate(tables, 3, leaves)
    live = tables[4] & ~tables[5][:, None]
    np.testing.assert_allclose(plan.value, values, atol=1e-5)
    np.testing.assert_allclose(np.asarray(plan.q)[live], q[live], atol=1e-5)
    weights = tables[4] * np.exp(np.where(tables[3], 2, -2)[:, None] * q)
    np.testing.assert_allclose(plan.policy[:5], (weights / weights.sum(1)[:, None])[:5], atol=1e-5)
    assert plan.action[:5].tolist() == weights.argmax(1)[:5].tolist()
    assert plan.transitions == 6 * (18 + 18**2 + 18**3)


@pytest.mark.parametrize("independent", [False, True])
def test_sampled_choice_is_unbiased(key, independent):
    tables, leaves = oracles.random_tables(1), np.arange(6.0)
    plan = SparseSampling(1, 2, independent=independent)(
        key, Dense(*tables), table(leaves), [0] * 8000
    )
    legal = tables[4][0]
    expected = oracles.backup(*tables, leaves)[0][0]
    np.testing.assert_allclose(np.asarray(plan.q)[:, legal].mean(0), expected[legal], atol=0.04)


def test_case_study_and_the_gain_from_strata(key):
    states, optimal = oracles.CASE_STATES[::4], oracles.case_study()
    nodes = np.linspace(-1.1, 1.1, 2201)
    values = jnp.asarray(optimal(nodes))
    errors = []
    for search in SparseSampling(2, 30), SparseSampling(2, (30, 30), independent=True):
        plan = search(key, CaseStudy(), lambda s: values[(s * 1000 + 1100.5).astype(int)], states)
        errors.append(np.sqrt(np.mean((plan.value - optimal(states)) ** 2)))
    assert errors[0] < 0.008 and 5 * errors[0] < errors[1] < 0.06


def test_gradients_match_finite_differences(key):
    @jax.jit
    def total(x):
        game = CaseStudy(discount=x[0], std=x[1])
        return SparseSampling(2, 8)(
            key, game, lambda s: x[2] * s**2, jnp.array([0.3, -0.7]) * x[3]
        ).value.sum()

    x = jnp.array([0.8, 0.3, 1.5, 1.0])
    differences = [(total(x + step) - total(x - step)) / 2e-3 for step in 1e-3 * np.eye(4)]
    np.testing.assert_allclose(jax.grad(total)(x), differences, rtol=0.02, atol=3e-3)


def test_inputs_as_users_have_them(key):
    search, game = SparseSampling(1, 4), Drift(std=1)
    clean = search(key, game, jnp.square, jnp.array([1.0, 2.0])).value
    for other, states in (jax.random.PRNGKey(0), [1, 2]), (key, np.array([1.0, 2.0])):
        np.testing.assert_array_equal(search(other, game, jnp.square, states).value, clean)
    assert search(key, game, None, 1.0).q.shape == (1,)
    assert search(key, game, None, np.ones((2, 3))).value.shape == (2, 3)
    assert search(key, game, None, []).policy.shape == (0, 1)
    for arguments, words in [
        ((0, game, None, 1.0), "PRNG key"),
        ((key, Drift, None, 1.0), r"Drift\(\)"),
        ((key, game, np.ones(2), None), "function of one state"),
        ((key, game, lambda s: jnp.ones(3), 1.0), "one number"),
        ((key, Dense(*oracles.random_tables(0)), None, [0.5]), "do not fit"),
    ]:
        with pytest.raises(TypeError, match=words):
            search(*arguments)


def test_pytree_states_and_key_noise(key):
    class Walk(jaxeis.Game):
        num_actions = 2

        def step(self, state, action, key):
            x = state["x"] + action * jax.random.normal(key, (2,))
            return {"x": x, "t": state["t"] + 1}, action

        def sample_state(self, key):
            return {"x": jnp.zeros(2), "t": 0}

    states = {"x": [[1.0, 0.0], [0.0, 2.0]], "t": [0, 5]}
    plan = SparseSampling(1, 4000)(key, Walk(), lambda s: (s["x"] ** 2).sum() + s["t"], states)
    np.testing.assert_allclose(plan.q, [[2, 5], [10, 13]], atol=0.2)
    with pytest.raises(ValueError, match="batch axes"):
        SparseSampling(1)(key, Walk(), None, {"x": np.zeros((3, 2)), "t": [0, 5]})


def test_new_weights_are_used_and_never_recompile(key):
    traces = []

    class Counted(Drift):
        def step(self, state, action, noise):
            traces.append(1)
            return state, 0

    def value(state):
        return weights[0] * state

    for index in range(50):
        weights, game = jnp.array([1.0 * index]), Counted(discount=index / 50)
        plan = SparseSampling(1, temperature=index)(key, game, value, 1.0)
        assert plan.value == pytest.approx(index**2 / 50, rel=1e-5)
        first = len(traces) if index == 0 else first  # noqa: F821
    assert len(traces) == first


@pytest.mark.parametrize("independent", [False, True])
def test_chunking_changes_nothing(key, monkeypatch, independent):
    def run(states):
        return SparseSampling(2, 4, independent=independent)(key, CaseStudy(), jnp.sin, states).q

    whole = run(oracles.CASE_STATES[:99])
    monkeypatch.setattr(batch, "lanes", lambda elements: 40)
    np.testing.assert_allclose(run(oracles.CASE_STATES[:98]), whole[:98], atol=1e-5)


def test_memory_does_not_grow_with_the_tree(key):
    search = SparseSampling(3, 30)
    compiled = jax.jit(lambda s: search(key, CaseStudy(), None, s)).lower(np.ones(1000)).compile()
    cost = search.cost(CaseStudy(), 1000)
    assert cost.transitions == 1000 * (150 + 150**2 + 150**3) > 2**31
    if jax.default_backend() == "cpu":
        assert compiled.memory_analysis().temp_size_in_bytes < 2 * cost.bytes < 2**26


def test_a_search_above_its_limit_is_refused(key):
    with pytest.raises(ValueError, match=r"needs [\d,]+ transitions, above max_transitions"):
        SparseSampling(8, 30)(key, CaseStudy(), None, 0.5)
    with pytest.raises(ValueError, match="bytes, above max_bytes=1,000"):
        jaxeis.PUCT(100, max_bytes=1e3)(key, CaseStudy(), None, 0.5)
