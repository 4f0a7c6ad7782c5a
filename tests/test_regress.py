import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.spatial import KDTree

import jaxeis
from jaxeis.functions import Policy, Value
from jaxeis.neighbors import Index
from jaxeis.regress import Examples


class Plane(jaxeis.Game):
    """Two features, and a third that says who moves but that regressors do not see."""

    discount: float = 0.5
    num_actions = 2

    def maximizer(self, state):
        return state[2] > 0

    def features(self, state):
        return state[:2]

    def sample_state(self, key):
        return jax.random.uniform(key, (3,), minval=-1, maxval=1)


def own_network(**settings):
    """A `Neural` with a user's module. NNX does not import on every release of JAX."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Small(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.first, self.last = nnx.Linear(2, 32, rngs=rngs), nnx.Linear(32, 3, rngs=rngs)

        def __call__(self, x):
            output = self.last(jnp.tanh(self.first(x)))
            return output[0], output[1:]

    return jaxeis.Neural(Small(), **settings)


@jax.jit
def _fit(regressor, game, examples):
    key = jax.random.key(0)
    return regressor.fit(key, game, regressor.init(key, game, examples.states, examples), examples)


def fit(regressor, states, values, weights=None):
    weights = np.ones(len(values)) if weights is None else weights
    policy = np.eye(2)[1 * (states[:, 0] > 0)]
    model = _fit(regressor, Plane(), Examples(states, values[:, None], weights[:, None], policy))
    return Value(Plane(), model), Policy(Plane(), model)


POINTS = np.random.default_rng(0).uniform(-1, 1, (4000, 3))
REGRESSORS = {
    "grid": jaxeis.Grid(8),
    "cells": jaxeis.Grid(12, interpolate=False),
    "neighbors": jaxeis.NearestNeighbors(),
    "neural": jaxeis.Neural(steps=600, hidden=[32, 32], learning_rate=0.01),
}


@pytest.fixture(scope="module", params=[*REGRESSORS, "own"])
def regressor(request):
    return REGRESSORS.get(request.param) or own_network(optimizer=optax.adam(0.01), steps=600)


def test_players_stay_apart_and_missing_values_are_ignored(regressor):
    truth = 1000 + POINTS[:, 0] + np.sign(POINTS[:, 2]) * (3 + POINTS[:, 1] ** 2)
    weights = 1.0 * (np.arange(4000) % 7 > 0)
    value, policy = fit(regressor, POINTS, np.where(weights, truth, np.nan), weights)
    assert abs(value(POINTS) - truth).mean() < 0.15
    assert (policy(POINTS).argmax(1) == (POINTS[:, 0] > 0)).mean() > 0.95


def test_a_constant_feature_and_target(regressor):
    value, _ = fit(regressor, POINTS * [1, 0, 1], np.full(4000, 7.0))
    np.testing.assert_allclose(value(POINTS), 7, atol=1e-3)


@pytest.mark.parametrize("name", ["grid", "cells"])
def test_empty_cells_and_far_states_are_not_zero(name):
    value, _ = fit(REGRESSORS[name], POINTS, 5 + POINTS[:, 0], 1.0 * (np.arange(4000) < 12))
    found = value(10 * POINTS)
    assert 3.7 < found.min() <= found.max() < 6.3


def test_interpolation_is_exact_on_a_bilinear_function():
    truth = POINTS[:, 0] * POINTS[:, 1] + POINTS[:, 0]
    assert abs(fit(REGRESSORS["grid"], POINTS, truth)[0](POINTS) - truth).max() < 0.005


def test_cell_averages_of_a_million_samples():
    points = np.random.default_rng(1).uniform(0, 1, (10**6, 3))
    values = 100 + points[:, 0]
    value, _ = fit(jaxeis.Grid((2, 1), (0, 1), interpolate=False), points, values)
    left = points[:, 0] < 0.5
    np.testing.assert_allclose(
        value([[0.1, 0, 1], [0.9, 0, 1]]), [values[left].mean(), values[~left].mean()], rtol=1e-5
    )


@pytest.mark.parametrize(("count", "dimensions"), [(9, 1), (1001, 2), (500, 5), (300, 32)])
def test_neighbours_are_exact(count, dimensions):
    points, queries = np.random.default_rng(0).normal(size=(2, count, dimensions))
    found = jax.jit(lambda p, q: jax.vmap(lambda x: Index.of(p).nearest(x, 5)[1])(q))(
        points, 2 * queries
    )
    np.testing.assert_array_equal(found, KDTree(points).query(2 * queries, 5)[1])


def test_neighbours_among_duplicates_and_at_nan():
    points = np.random.default_rng(0).integers(4, size=(600, 2)) / 3.0
    found = jax.jit(lambda p: jax.vmap(lambda x: Index.of(p).nearest(x, 50)[0])(p))(points)
    np.testing.assert_allclose(found, KDTree(points).query(points, 50)[0] ** 2, atol=1e-6)
    assert np.isnan(fit(REGRESSORS["neighbors"], POINTS, POINTS[:, 0])[0]([np.nan, 0, 1]))


def test_distances_do_not_cancel():
    points = np.array([[10000, 0, 1], [10001, 0, 1], [10002, 0, 1.0]])
    assert fit(jaxeis.NearestNeighbors(1), points, np.arange(3.0))[0]([10001.9, 0, 1]) == 2


@pytest.mark.parametrize("count", [4000, 12_000])
def test_batch_norm_keeps_the_examples_statistics(count):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Normed(nnx.Module):
        """Its features are useless until they are normalised."""

        def __init__(self):
            rngs = nnx.Rngs(0)
            self.norm, self.last = nnx.BatchNorm(2, rngs=rngs), nnx.Linear(2, 1, rngs=rngs)

        def __call__(self, x):
            return self.last(jnp.tanh(self.norm(50 + 7 * x) / 10))[0] * 10

    points = np.random.default_rng(0).uniform(-1, 1, (count, 3))
    points[:, 0] = np.sign(points[:, 2]) * np.linspace(0, 1, count)  # a half for each player
    value, _ = fit(jaxeis.Neural(Normed(), learning_rate=0.05), points, points[:, 0])
    assert abs(value(points) - points[:, 0]).max() < 0.1
    seen = 50 + 7 * (points[:, :2] - points[:, :2].mean(0)) / points[:, :2].std(0)
    for network, sign in zip(value.model.networks, (1, -1), strict=True):
        own = seen[sign * points[:, 2] > 0]
        np.testing.assert_allclose(network.fixed, [own.mean(0), own.var(0)], rtol=0.05)


@pytest.mark.parametrize(
    ("optimizer", "batch_size"),
    [
        (optax.lbfgs(), 4000),
        pytest.param(optax.lbfgs(), 128, marks=pytest.mark.slow),
        (optax.chain(optax.adam(0.03), optax.contrib.reduce_on_plateau(0.5, 20)), 128),
    ],
)
def test_optimisers_that_need_the_loss(optimizer, batch_size):
    regressor = jaxeis.Neural(optimizer=optimizer, hidden=(8,), batch_size=batch_size)
    value, _ = fit(regressor, POINTS, POINTS[:, 1] ** 2)
    assert abs(value(POINTS) - POINTS[:, 1] ** 2).mean() < 0.05


def test_our_own_products_ask_for_full_precision(key):
    examples = Examples(POINTS, POINTS[:, :1], np.ones((4000, 1)), None)
    cells, game = np.arange(8) % 4, jaxeis.LoggedGame(POINTS, 1, 0.5)
    real = jaxeis.Transitions(
        POINTS, np.zeros(4000, int), POINTS[:, 0], POINTS, np.zeros(4000, bool)
    )
    whole = jaxeis.Transitions(cells, 0 * cells, 1.0 * cells, cells, cells < 0)
    for function, *arguments in [
        (_fit, jaxeis.Neural(), Plane(), examples),
        (jaxeis.NeuralGaussian().init, key, game, real),
        (jaxeis.LowRankModel(2, states=4).init, key, jaxeis.LoggedGame(cells, 1, 0.5), whole),
    ]:
        lines = jax.jit(function).lower(*arguments).as_text().splitlines()
        products = [line for line in lines if "dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)
