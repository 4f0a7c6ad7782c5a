import itertools
from typing import Any

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest

import jaxeis
from jaxeis import batch
from jaxeis.games import CaseStudy, TicTacToe

from . import oracles
from .small import Dense, game_of, table


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
def test_plain_visits_and_values_are_those_of_mctx(foreign, key, rule):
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
    summary = theirs.search_tree.summary()
    np.testing.assert_array_equal(plan.visits, summary.visit_counts)
    np.testing.assert_allclose(signs[:64] * plan.value, summary.value, atol=1e-5)
    q = jnp.where(plan.visits > 0, signs[:64, None] * plan.q, 0)
    np.testing.assert_allclose(q, summary.qvalues, atol=1e-5)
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
def test_with_exact_leaves_the_action_attains_the_value(key, search):
    search = search.replace(exact_leaves=True)
    plan = search(key, CaseStudy(), jnp.square, oracles.CASE_STATES[::8])
    np.testing.assert_allclose(plan.q[np.arange(len(plan.q)), plan.action], plan.value, atol=1e-6)


def test_chance_nodes_converge(key):
    states, optimal = oracles.CASE_STATES[::25], oracles.case_study()
    nodes = np.linspace(-1.1, 1.1, 221)
    values = jnp.asarray(optimal(nodes))

    def errors(simulations, offset):
        leaves = jax.tree_util.Partial(jnp.interp, xp=nodes, fp=values + offset)
        plan = jaxeis.GumbelMCTS(simulations, exact_leaves=True)(key, CaseStudy(), leaves, states)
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


def test_a_gpu_block_leaves_room_for_the_network(foreign, monkeypatch):
    pgx = pytest.importorskip("pgx")
    monkeypatch.setattr(batch, "on_cpu", lambda: False)
    search, kernel = jaxeis.GumbelMCTS(32), jnp.zeros((256, 17, 3, 3))

    def network(state):
        planes = state.observation.astype(float).transpose(2, 0, 1)[None]
        hidden = jax.lax.conv(planes, kernel, (1, 1), "SAME")
        return hidden.mean(), hidden.ravel()[:362]

    cost = search.cost(jaxeis.from_pgx(pgx.make("go_19x19")), 4096, network)
    assert search.max_bytes / 4 < cost.bytes <= search.max_bytes


GUIDED = {"puct": jaxeis.PUCT, "gumbel": jaxeis.GumbelMCTS}
guided = pytest.mark.parametrize("kind", GUIDED.values(), ids=GUIDED)


class Bet(jaxeis.Game):
    """Take `sure`, or draw one of the `prizes`, which is paid at once or on the next move.

    The state is the move and the prize owed. `sign` is -1 to give the game to the minimizer.
    """

    prizes: jax.Array
    odds: jax.Array
    sure: float
    late: float
    sign: float = 1.0
    length: float = 2.0
    num_actions = 2
    noise = jaxeis.Choice(lambda game, state, action: game.odds)

    def step(self, state, action, outcome):
        prize = (state[0] == 0) * jnp.where(action == 1, self.prizes[outcome], self.sure)
        owed = prize * self.late * action
        return jnp.stack([state[0] + 1, owed]), self.sign * (state[1] + prize - owed)

    def maximizer(self, state):
        return jnp.asarray(self.sign > 0)

    def terminal(self, state):
        return state[0] >= self.length

    def sample_state(self, key):
        return jnp.zeros(2)


def ripple(size):
    """A value function that knows nothing, like a new network."""
    return jax.tree_util.Partial(_ripple, size)


def _ripple(size, state):
    return size * jnp.sin(37 * state.sum())


DIE = np.linspace(0.2, 1.1, 10), np.full(10, 0.1), 0.4
BETS = [  # all with ten outcomes, to share one compilation
    DIE,
    (np.r_[1, -99, np.zeros(8)], np.r_[0.99, 0.01, np.zeros(8)], 0.5),
    (np.r_[np.zeros(9), 1e4], np.r_[np.full(9, 0.1111), 1e-4], 0.5),
]


@guided
def test_a_bet_is_worth_its_expected_prize(key, kind):
    cases = itertools.product(BETS, [0, 1], [1, -1], [2, np.inf], [0.0, 0.005])
    for (prizes, odds, sure), late, sign, length, size in cases:
        game = Bet(prizes, odds, sure, late, sign, length)
        plan, q = kind(128)(key, game, ripple(size), np.zeros((8, 2))), [sure, odds @ prizes]
        np.testing.assert_allclose(sign * plan.q, np.tile(q, (8, 1)), atol=0.02)
        np.testing.assert_allclose(sign * plan.value, max(q), atol=0.02)
        assert (plan.action == np.argmax(q)).all() and (plan.policy.argmax(1) == plan.action).all()


@guided
@pytest.mark.parametrize("plain", [False, True])
def test_mean_returns_prefer_the_die_too(key, kind, plain):
    plan = kind(256, plain=plain)(key, Bet(*DIE, late=1), ripple(0.3), np.zeros((8, 2)))
    assert (plan.action == 1).all()
    np.testing.assert_allclose(plan.q[:, 1], 0.65, atol=0.06)


@guided
def test_many_outcomes_are_all_tried_if_the_budget_allows(key, kind):
    game = Bet(np.r_[np.ones(59), -999], np.r_[np.full(59, 0.999 / 59), 0.001], 0.5, late=0)
    plan = kind(256)(key, game, None, np.zeros((8, 2)))
    np.testing.assert_allclose(plan.q[:, 1], 0, atol=1e-3)
    assert not plan.action.any()


def test_fixed_depth_weighs_rare_outcomes(key):
    for (prizes, odds, sure), late, sign in itertools.product(BETS, [0, 1], [1, -1]):
        game = Bet(prizes, odds, sure, late, sign)
        plan = jaxeis.FixedDepthMCTS(2, 16)(key, game, None, np.zeros((8, 2)))
        np.testing.assert_allclose(sign * plan.q[:, 1], odds @ prizes, atol=1e-4)


class Hazard(jaxeis.Game):
    """Action 0 pays 0.5. Action 1 pays 1, but loses 200 more one time in a hundred."""

    discount: float = 0.5
    num_actions = 2
    noise = jaxeis.Choice([0.99, 0.01])

    def step(self, state, action, outcome):
        return state, jnp.where(action == 1, 1 - 200.0 * outcome, 0.5)

    def sample_state(self, key):
        return 0.0


def test_fixed_depth_sums_a_choice_of_rewards(key):
    plan = jaxeis.FixedDepthMCTS(2, 8)(key, Hazard(), None, np.zeros(8))
    np.testing.assert_allclose(plan.q, np.tile([0.75, -0.75], (8, 1)), atol=1e-5)
    assert plan.transitions == 8 * (2 * 8 * 2) * 2


class Wage(jaxeis.Game):
    """The first action sets a wage of 0.45 or 0.7, which the second move pays with noise."""

    noise: Any
    remembers: bool  # whether the next state depends on the noise
    sign: float
    length: float
    num_actions = 2
    maximizer, terminal = Bet.maximizer, Bet.terminal

    def step(self, state, action, noise):
        if isinstance(self.noise, jaxeis.Key):  # each action has its own luck, to tempt a max
            noise = jax.random.normal(jax.random.fold_in(noise, action))
        wage = jnp.where(state[0] == 0, 0.45 + 0.25 * action, 0)
        after = jnp.stack([state[0] + 1, wage, noise if self.remembers else 0])
        return after, self.sign * (state[0] == 1) * (state[1] + 0.3 * noise)

    def sample_state(self, key):
        return jnp.zeros(3)


@guided
@pytest.mark.parametrize(
    ("noise", "remembers"),
    [
        (jaxeis.Key(), True),
        (jaxeis.Normal(), False),
        pytest.param(jaxeis.Key(), False, marks=pytest.mark.slow),
        pytest.param(jaxeis.Normal(), True, marks=pytest.mark.slow),
    ],
)
def test_a_late_noisy_reward_is_neither_shrunk_nor_inflated(key, kind, noise, remembers):
    for sign, length, size in itertools.product([1, -1], [2, np.inf], [0.0, 0.01]):
        game = Wage(noise, remembers, sign, length)
        plan = kind(128)(key, game, ripple(size), np.zeros((256, 3)))
        np.testing.assert_allclose(sign * plan.q.mean(0), [0.45, 0.7], atol=0.04)
        assert sign * plan.value.mean() == pytest.approx(0.7, abs=0.04)
        assert plan.action.mean() > 0.9


class Web(jaxeis.Game):
    """A random graph in which every move pays `wage`, so every state has the same value."""

    after: jax.Array  # [S, A, K]
    noise: Any
    sign: float
    wage: float = 0.0
    discount: float = 0.997
    num_actions = 4
    maximizer = Bet.maximizer

    def step(self, state, action, noise):
        if isinstance(self.noise, jaxeis.Uniform):
            noise = (noise * self.after.shape[2]).astype(int)
        return self.after[state, action, 0 if noise is None else noise], self.wage

    def sample_state(self, key):
        return jnp.int32(0)


@guided
@pytest.mark.parametrize(
    "noise", [None, jaxeis.Choice([0.9, 0.1]), jaxeis.Uniform()], ids=["none", "choice", "uniform"]
)
def test_values_do_not_climb_on_leaf_noise(key, kind, noise):
    rng = np.random.default_rng(0)
    after, errors = rng.integers(2**16, size=(2**16, 4, 8), dtype=np.int32), rng.normal(size=2**16)
    for sign, wage, size in [(1, 0, 1), (-1, 0, 1e-3), (1, 1, 0.05)]:
        game, true = Web(after, noise, sign, wage, 0.99), 100 * wage
        leaves = table(true + size * (errors - errors.mean()))
        plan = kind(32)(key, game, leaves, np.arange(1024))
        assert abs(np.asarray(plan.value, float).mean() - true) < 0.03 * size
        assert sign * (np.asarray(plan.q, float).mean() - true) < 0.03 * size


@guided
@pytest.mark.slow
def test_training_on_noisy_leaves_drifts_no_more_than_mctx(key, kind):
    after = np.random.default_rng(0).integers(512, size=(512, 4, 1), dtype=np.int32)

    def drift(search):
        def sweep(values, key):
            leaves = table(values + jax.random.normal(key, values.shape))
            return search(key, Web(after, None, 1), leaves, jnp.arange(512)).value, None

        return abs(jax.lax.scan(sweep, jnp.zeros(512), jax.random.split(key, 400))[0].mean())

    # A tree meets some states twice in so small a graph, so even mctx's value drifts a little.
    assert drift(kind(16)) < 1.2 * drift(kind(16, plain=True)) < 5


@guided
def test_the_search_rule_chooses_among_noisy_leaves(key, kind):
    """The best of a few noisy leaves is a worse guide than the mean of many."""
    rng = np.random.default_rng(0)
    game = Web(rng.integers(4096, size=(4096, 4, 1), dtype=np.int32), None, 1)
    arguments = key, game, table(rng.normal(size=4096)), np.arange(256)
    np.testing.assert_array_equal(*(kind(32, plain=x)(*arguments).action for x in (False, True)))


@guided
def test_gradients_pass_through_chance_nodes(key, kind):
    def worth(prizes, odds):
        game = Bet(prizes, odds / odds.sum(), 0.4, late=1)
        return kind(128)(key, game, None, jnp.zeros(2)).q[1]

    prizes, odds = np.array([0.2, 3.0, 5.0]), np.array([0.75, 0.25, 0])
    by_prize, by_odds = jax.jit(jax.grad(worth, (0, 1)))(prizes, odds)
    np.testing.assert_allclose(by_prize, odds, atol=1e-4)
    np.testing.assert_allclose(by_odds[:2], (prizes - odds @ prizes)[:2], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("search", [jaxeis.PUCT, jaxeis.GumbelMCTS])
def test_a_sure_reward_does_not_starve_a_better_one_behind_two_dice(key, search):
    """With a 4 and two rolls left, rolling on is worth 4.25."""

    def step(state, action, die):
        (left, face), keeps = state, action == 0
        return (jnp.where(keeps, 0, left - 1), die + 1), face * (keeps | (left == 1))

    game = game_of(step, jaxeis.Choice(6), 1, 2, lambda key: (3, 4), terminal=lambda s: s[0] <= 0)
    plan = search(5000)(key, game, None, (3, 4))
    assert plan.action == 1 and plan.q[1] == pytest.approx(4.25, abs=0.02)
