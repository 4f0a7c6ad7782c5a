"""The regressors: accuracy inside EIS, and speed beside plain Optax, SciPy and scikit-learn."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.spatial import KDTree
from sklearn.neighbors import NearestNeighbors

import jaxeis
from jaxeis.neighbors import Index
from jaxeis.regress import Examples
from tests import oracles

from .harness import KEY, race, report


def accuracy(quick: bool) -> None:
    for regressor, explorer, target in (
        (jaxeis.Neural(), jaxeis.UniformStates(), 0.02),
        (jaxeis.NearestNeighbors(), jaxeis.UniformStates(), 0.05),
    ):
        eis = jaxeis.EIS(regressor=regressor, explorer=explorer)
        solutions = [
            eis.run(key, jaxeis.games.CaseStudy(), 1 if quick else 30)
            for key in jax.random.split(KEY, 1 if quick else 5)
        ]
        errors = [oracles.case_error(solution.value) for solution in solutions]
        report(
            f"case study, {type(regressor).__name__}",
            f"sup error {np.mean(errors):.3f}, at worst {max(errors):.3f}",
            str(target),
            np.mean(errors) <= target,
        )


def perceptron(sizes):
    return [
        (0.1 * jax.random.normal(KEY, (m, n)), jnp.zeros(n)) for m, n in itertools.pairwise(sizes)
    ]


def apply(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.silu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def by_hand(loss, params, rows, steps, batch=128):
    """The scanned Optax loop that a user would write."""
    optimizer = optax.adam(3e-3)

    def update(carry, chosen):
        updates, memory = optimizer.update(jax.grad(loss)(carry[0], chosen), carry[1])
        return (optax.apply_updates(carry[0], updates), memory), None

    return jax.lax.scan(
        update, (params, optimizer.init(params)), jax.random.randint(KEY, (steps, batch), 0, rows)
    )[0][0]


def fitting(quick: bool) -> None:
    x, steps = jax.random.normal(KEY, (4096, 8)), 5 if quick else 500
    examples = Examples(x, x[:, :1], jnp.ones((4096, 1)), jax.nn.softmax(x[:, :4]))
    game, neural = jaxeis.LoggedGame(x, 4, 0.9), jaxeis.Neural(steps=steps)

    @jax.jit
    def plain(params, x, values, policy):
        def loss(params, rows):
            squares = (apply(params[0], x[rows]) - values[rows]) ** 2
            return (
                squares.mean()
                + optax.softmax_cross_entropy(apply(params[1], x[rows]), policy[rows]).mean()
            )

        return by_hand(loss, params, len(x), steps)

    model, params = (
        neural.init(KEY, game, x, examples),
        [perceptron((8, 64, 64, n)) for n in (1, 4)],
    )
    fit = jax.jit(jaxeis.Neural.fit)
    ours, theirs = race(
        lambda: fit(neural, KEY, game, model, examples),
        lambda: plain(params, x, examples.values, examples.policy),
    )
    ratio = ours.warm / theirs.warm
    report("Neural's time against a plain Optax loop", f"{ratio:.2f}x", "1.1x", ratio <= 1.1)


def neighbors(quick: bool) -> None:
    count = 256 if quick else 8192
    for dimensions in 2, 32:
        points, queries = np.random.default_rng(0).random((2, count, dimensions), np.float32)
        index, tree = jax.jit(Index.of)(points), KDTree(points)
        learner = NearestNeighbors(n_neighbors=8, n_jobs=-1).fit(points)
        query = jax.jit(
            lambda index, q: jaxeis.batch.map_states(lambda x: index.nearest(x, 8)[1], q, (count,))
        )
        ours, scipy, sklearn = race(
            lambda f=query, i=index, q=queries: f(i, q),
            lambda t=tree, q=queries: t.query(q, 8, workers=-1)[1],
            lambda s=learner, q=queries: s.kneighbors(q)[1],
            repeats=3,
        )
        assert (ours.result == scipy.result).mean() > 0.999
        times = [f"{t.warm / count * 1e6:.1f}" for t in (ours, scipy, sklearn)]
        report(
            f"8 of {count} points in {dimensions} dimensions",
            "{} µs a query; SciPy {}; scikit-learn {}".format(*times),
        )


PARTS = [accuracy, fitting, neighbors]
