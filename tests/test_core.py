import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxeis
from jaxeis.games import CaseStudy
from jaxeis.seeds import Seed

from .small import Drift


def test_classes_with_equal_fields_do_not_share_code():
    def make(reward):
        class Same(jaxeis.Game):
            discount: float = 0.5
            num_actions = 1

            def step(self, state, action, noise):
                return state, reward

        return Same()

    run = jax.jit(lambda game: game.step(0, 0, None)[1])
    assert [int(run(make(reward))) for reward in range(60)] == list(range(60))


def test_any_spelling_of_a_number_compiles_once():
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda game: game.gain * 2, 1))
    assert [run(Drift(gain=x)) for x in (1, 1.0, np.float32(1), np.float64(1), jnp.ones(()))] == [
        2
    ] * 5


def test_fields_without_annotations_and_with_lists():
    class Bare(jaxeis.Game):
        costs: jax.Array
        size: int = 3
        discount = 0.25
        num_actions = 2

    class Child(Bare):
        size = 4
        discount = 0.75

    game = Child([1, 2.5])
    assert (Bare([1]).discount, game.discount, game.size) == (0.25, 0.75, 4)
    assert game.replace(discount=0).discount == 0
    assert jax.jit(lambda g: jnp.zeros(g.size) + g.costs[1])(game).tolist() == [2.5] * 4
    with pytest.raises(AttributeError):
        game.size = 5


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: CaseStudy(discount=1.5), "discount must be in"),
        (lambda: CaseStudy(discount=np.nan), "discount must be in"),
        (lambda: CaseStudy(discount="0.5"), "must be a number"),
        (lambda: type("G", (jaxeis.Game,), {})(), "num_actions"),
        (lambda: type("G", (jaxeis.Game,), {"num_actions": 2, "noise": jaxeis.Normal})(), "noise"),
        (lambda: jaxeis.Choice([0.5, 0.4]), "sum to 1"),
        (lambda: jaxeis.Normal(-1), "shape"),
        (lambda: jaxeis.SparseSampling(0), "depth"),
        (lambda: jaxeis.SparseSampling(2, [4]), "width"),
        (lambda: jaxeis.SparseSampling(2, temperature=-1), "temperature"),
        (lambda: jaxeis.PUCT(2.5), "simulations"),
        (lambda: jaxeis.Grid(0), "cells"),
        (lambda: jaxeis.Grid(bounds=(1, 0)), "bounds"),
        (lambda: jaxeis.Neural(steps=0), "steps"),
        (lambda: jaxeis.EIS(regressor=jaxeis.Grid), "instance"),
        (lambda: jaxeis.EpsilonGreedyPlay(epsilon=2), "epsilon"),
        (lambda: jaxeis.IterVAML(loss="mle"), "one of"),
    ],
)
def test_bad_settings_fail_on_construction(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


def test_streams_are_uniform_and_unrelated():
    index = jnp.arange(4096)
    first, second = Seed.of(jax.random.key(0)), Seed.of(jax.random.key(1))
    streams = np.array(
        [
            *(seed.uniform(index) for seed in (first, second, first.child(0), first.child(1))),
            *(
                first.child(index).uniform(),
                first.fork(index).uniform(),
                first.uniform(index + 4096),
            ),
            Seed.of(first.key()).uniform(index),
        ]
    )
    assert min(stats.kstest(x, "uniform").pvalue for x in streams) > 1e-3
    lagged = np.concatenate([streams[:, 1:], streams[:, :-1]])
    assert abs(np.corrcoef(lagged) - np.eye(16)).max() < 0.06


def test_stratified_draws_are_unbiased_and_better(key):
    seeds = Seed.of(key).child(jnp.arange(4000))
    draw = jax.vmap(lambda seed, i: jaxeis.Normal((2, 3)).draw(seed, i, 16), (None, 0))
    draws = np.asarray(jax.vmap(draw, (0, None))(seeds, jnp.arange(16))).reshape(4000, 16, 6)
    np.testing.assert_allclose(np.cov(draws.reshape(-1, 6).T), np.eye(6), atol=0.03)
    assert draws.mean(1).std(0).max() < 0.6 / 4
