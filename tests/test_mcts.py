import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest

import jaxeis
from jaxeis.games import CaseStudy, TicTacToe

from . import oracles
from .small import Dense, table


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
def test_plain_visits_are_those_of_mctx(foreign, key, rule):
    """On a random deterministic game with endings and repeated moves."""
    rng, size = np.random.default_rng(0), 200
    after, rewards = (
        jnp.asarray(rng.integers(size, size=(size, 5))),
        jnp.asarray(rng.normal(size=(size, 5))),
    )
    signs, ends = jnp.asarray(rng.choice([-1.0, 1.0], size)), jnp.arange(size) >= 180
    values, logits = jnp.asarray(rng.normal(size=size)), jnp.asarray(rng.normal(size=(size, 5)))

    class Graph(jaxeis.Game):
        discount: float = 0.9
        num_actions = 5
        noise = None
        step = lambda self, s, a, _: (after[s, a], rewards[s, a])  # noqa: E731
        maximizer = lambda self, s: signs[s] > 0  # noqa: E731
        terminal = lambda self, s: ends[s]  # noqa: E731
        sample_state = lambda self, key: 0  # noqa: E731

    def expand(_params, _key, a, s):
        t = jnp.where(ends[s], s, after[s, a])
        reward, discount = ~ends[s] * signs[s] * rewards[s, a], 0.9 * ~ends[t] * signs[s] * signs[t]
        return mctx.RecurrentFnOutput(
            reward=reward, discount=discount, prior_logits=logits[t], value=signs[t] * values[t]
        ), t

    states = jnp.arange(64)
    root = mctx.RootFnOutput(
        prior_logits=logits[:64], value=(signs * values)[:64], embedding=states
    )
    if rule == "puct":
        ours = jaxeis.PUCT(50, plain=True)
        theirs = jax.jit(
            lambda: mctx.muzero_policy(None, key, root, expand, 50, dirichlet_fraction=0.0)
        )()
    else:
        ours = jaxeis.GumbelMCTS(50, plain=True)
        theirs = jax.jit(
            lambda: mctx.gumbel_muzero_policy(None, key, root, expand, 50, gumbel_scale=0.0)
        )()
    plan = ours(key, Graph(), lambda s: values[s], states, lambda s: logits[s])
    np.testing.assert_array_equal(plan.visits, theirs.search_tree.summary().visit_counts)
    np.testing.assert_allclose(plan.policy, theirs.action_weights, atol=1e-3)


class NoisyChain(jaxeis.Game):
    """Action 1 pays 0.5 more than action 0, in noise. V* is 1 at a discount of 0.5."""

    discount: float = 0.5
    num_actions = 2

    def step(self, state, action, key):
        return state, 0.5 * action + jax.random.uniform(key, minval=-1, maxval=1)

    def sample_state(self, key):
        return 0.0


def test_fixed_depth_meets_the_papers_bound(key):
    errors = []
    for m in 64, 1024:
        values = jaxeis.FixedDepthMCTS(2, m)(key, NoisyChain(), lambda s: 3.0, np.zeros(128)).value
        assert np.abs(values - 1).mean() <= 0.5**2 * 2 + 1 / m**0.5
        errors.append(np.sqrt(np.mean((values - 1.5) ** 2)))
    assert 2.8 < errors[0] / errors[1] < 6  # 4 for m^-1/2


@pytest.mark.parametrize("search", [jaxeis.PUCT(300), jaxeis.GumbelMCTS(300)])
def test_wins_and_losses_are_proven(key, search):
    boards = [
        [1, 1, 0, -1, -1, 0, 0, 0, 0],  # X wins at once
        [1, 1, 0, -1, 0, 0, 0, 0, 0],  # O is lost
        [1, -1, 1, 0, -1, 0, 0, 0, 1],  # O wins at once
        [1, -1, 1, 0, -1, 0, 0, 1, 0],  # O can hold the draw
    ]
    plan = search(key, TicTacToe(), lambda s: 0.3, boards)
    assert plan.value.tolist() == [1, 1, -1, 0]
    assert plan.action[0] == 2 and plan.policy[0, 2] == pytest.approx(1)
    assert (plan.visits.sum(1) == 300).all() and not plan.visits[np.array(boards) != 0].any()


@pytest.mark.parametrize("search", [jaxeis.PUCT(60), jaxeis.GumbelMCTS(60)])
def test_the_action_attains_the_value(key, search):
    plan = search(key, CaseStudy(), jnp.square, oracles.CASE_STATES[::8])
    np.testing.assert_allclose(plan.q[np.arange(len(plan.q)), plan.action], plan.value, atol=1e-6)


def test_chance_nodes_converge(key):
    states, optimal = oracles.CASE_STATES[::25], oracles.case_study()
    nodes = np.linspace(-1.1, 1.1, 221)
    values = jnp.asarray(optimal(nodes))

    def errors(simulations, offset):
        leaves = jax.tree_util.Partial(jnp.interp, xp=nodes, fp=values + offset)
        plan = jaxeis.GumbelMCTS(simulations)(key, CaseStudy(), leaves, states)
        return abs(plan.value - optimal(states)).mean()

    assert errors(2048, 0) < 0.02  # one sampled successor for each edge would leave 0.15
    assert errors(2048, 1) < errors(32, 1) - 0.015  # and it also looks deeper


@pytest.mark.slow
def test_under_vmap_and_scan_with_noise(key):
    game, search = Dense(*oracles.random_tables(0)), jaxeis.PUCT(20, noise=0.5)
    keys = jax.random.split(key, 4)

    def run(key):
        return search(key, game, table(np.arange(6)), 0).visits

    mapped = jax.jit(jax.vmap(run))(keys)
    np.testing.assert_array_equal(mapped, jax.lax.map(run, keys))
    assert (mapped.sum(1) == 20).all() and len(np.unique(mapped, axis=0)) > 1


def test_a_shared_network_runs_once_for_each_node(key):
    weights = jnp.asarray(np.random.default_rng(0).normal(size=(9, 37)))

    def network(state):
        hidden = jnp.tanh(state.astype(float) @ weights)
        return hidden.mean(), hidden[:9]

    def products(value, prior):
        run = jax.jit(lambda s: jaxeis.PUCT(4)(key, TicTacToe(), value, s, prior).value)
        lines = run.lower(np.zeros((3, 9), np.int8)).compile().as_text().splitlines()
        return sum(" dot(" in line for line in lines)

    assert (
        products(lambda s: network(s)[0], lambda s: network(s)[1]) == products(network, None) <= 2
    )
