import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis
from jaxeis import IterVAML, LowRankModel, TabularModel, Transitions, vaml
from jaxeis.games import CaseStudy

from . import oracles

STATES, ACTIONS = 12, 2


def mdp(seed):
    p, r, *_ = oracles.random_tables(seed, STATES, ACTIONS, branching=4)
    return (
        p,
        r,
        0.7,
        np.ones(STATES, bool),
        np.ones((STATES, ACTIONS), bool),
        np.zeros(STATES, bool),
    )


def logged(tables, each, seed=0):
    """`each` transitions for every state and action, and their empirical model."""
    p, r = tables[:2]
    state, action = np.indices((*r.shape, each))[:2].reshape(2, -1)
    u = np.random.default_rng(seed).random((len(state), 1))
    after = (p[state, action].cumsum(1) < u).sum(1).clip(max=len(p) - 1)
    counts = np.zeros_like(p)
    np.add.at(counts, (state, action, after), 1 / each)
    return Transitions(state, action, r[state, action], after), counts


def test_the_default_loss_is_unbiased():
    samples = np.random.default_rng(0).random((200_000, 2)) < 0.7
    observed = np.full(200_000, 0.5)
    assert vaml.itervaml_loss(samples, observed) == pytest.approx(0.04, abs=0.003)
    assert vaml.uncorrected_loss(samples, observed) == pytest.approx(0.04 + 0.21 / 2, abs=0.003)
    features = np.stack([samples, 2 * samples], -1)
    assert vaml.vaml_loss(features, np.tile([0.5, 1], (200_000, 1))) == pytest.approx(
        0.2, abs=0.015
    )
    assert vaml.itervaml_loss([1, 2], [0, 0]) == 2.5
    assert vaml.vagram_loss([[1, 5]], [[0, 0]], [[3, 0]]) == 9
    assert vaml.likelihood_loss([-1, -3]) == 2
    with pytest.raises(ValueError, match="m >= 2"):
        vaml.itervaml_loss(samples[:, :1], observed)
    with pytest.raises(ValueError, match="Expected"):
        vaml.itervaml_loss(samples.T, observed)


@pytest.mark.parametrize(
    "model",
    [TabularModel(learning_rate=0.1), LowRankModel(STATES), None],
    ids=["table", "full-rank", "none"],
)
def test_full_capacity_reproduces_value_iteration(key, model):
    tables = *_, legal, terminal = oracles.random_tables(0, STATES, ACTIONS)
    data, counts = logged(tables, 40)
    kept = legal[data.state, data.action] & ~terminal[data.state]
    data = Transitions(*(x[kept] for x in data[:4]), terminal[data.next_state][kept])
    loop, game = IterVAML(model, holdout=0, dyna=0.5), jaxeis.TabularGame(*tables)
    state, rng = loop.init(key, game, data), np.random.default_rng(0)
    if model:  # the first fit is already right, which would leave the refits nothing to do
        wrong = tuple(jnp.asarray(rng.normal(size=x.shape)) for x in state.model.params)
        state = state._replace(model=state.model.replace(params=wrong))
    for step_key in jax.random.split(key, 30):
        state, _ = loop.step(step_key, game, state)
    solution, optimal = loop.solution(game, state), oracles.iterate((counts, *tables[1:]))[1]
    np.testing.assert_allclose(solution.value(np.arange(STATES)), optimal, atol=0.005)
    assert solution.transitions == kept.sum() and solution.error == np.inf
    if model:
        in_model = jaxeis.value_iteration(solution.model).value(np.arange(STATES))
        np.testing.assert_allclose(in_model, optimal, atol=0.005)


def model_errors(key, loop, tables, data, iterations):
    """The state after each iteration, and the sup of e_k = (P - P̂) V_k."""
    game = jaxeis.TabularGame(*tables)
    state = loop.init(key, game, data)
    for iteration in range(iterations):
        values = np.asarray(loop.solution(game, state).value(np.arange(STATES)))
        state, _ = loop.step(jax.random.key(iteration), game, state)
        learned = np.asarray(state.model.probabilities())[..., :STATES]
        yield state, values, learned, (tables[0] - learned) @ values


@pytest.mark.slow
def test_theorem_2s_errors_are_small_and_likelihood_loses(key):
    """The theorem's bound holds for any model at all, so the errors in it are what is tested."""
    tables = p, r, discount, *_ = mdp(1)
    (data, counts), game = logged(tables, 200), jaxeis.TabularGame(*tables)
    loop, iterations = IterVAML(LowRankModel(2), holdout=0), 25
    for state, values, learned, _ in model_errors(key, loop, tables, data, iterations):
        q = np.asarray(jax.vmap(lambda s, fit=state.fit: fit(game, s)[0])(jnp.arange(STATES)))
        assert abs(q - r - discount * learned @ values).max() < 1e-5  # the regression error
    # Two shared distributions cannot match the data's rows, but can match their mean values.
    assert abs(counts - learned).max() > 0.2 and abs((counts - learned) @ values).max() < 0.01
    solution, optimal = loop.solution(game, state), oracles.iterate(tables)[1]
    earned = oracles.policy_value(p, r, discount, np.asarray(solution.policy(np.arange(STATES))))
    error = abs(solution.value(np.arange(STATES)) - optimal).max()
    from_sampling = abs(oracles.iterate((counts, *tables[1:]))[1] - optimal).max()
    assert (optimal - earned).max() < 0.01 and error < from_sampling + 0.01
    likelihood = loop.replace(loss="likelihood").run(key, game, iterations, data)
    assert error < abs(likelihood.value(np.arange(STATES)) - optimal).max() / 2
    assert likelihood.history.keys() >= {"model_error", "regression_error"}


@pytest.mark.slow
def test_the_squared_model_error_falls_as_one_over_n(key):
    def mean_square(each):
        runs = [
            list(model_errors(key, IterVAML(TabularModel()), mdp(s), logged(mdp(s), each, s)[0], 4))
            for s in range(4)
        ]
        return np.mean([run[-1][3] ** 2 for run in runs])

    assert 8 < mean_square(20) / mean_square(320) < 32


@pytest.mark.slow
def test_policy_evaluation_with_virtual_samples(key):
    tables = _, r, discount, *_ = mdp(2)
    (data, counts), game = logged(tables, 100), jaxeis.TabularGame(*tables)
    expected = oracles.policy_value(counts, r, discount, np.full((STATES, ACTIONS), 0.5))
    model = LowRankModel(3, samples=2, batch_size=512, steps=150, learning_rate=0.05)
    errors = [
        abs(
            IterVAML(model, loss=loss, policy=lambda s: jnp.ones(2) / 2, holdout=0)
            .run(key, game, 15, data)
            .value(np.arange(STATES))
            - expected
        ).mean()
        for loss in ("itervaml", "uncorrected")
    ]
    assert errors[0] < min(0.02, errors[1])


@pytest.mark.parametrize(
    "loop",
    [
        IterVAML(jaxeis.NeuralGaussian((16,), steps=30), jaxeis.Grid(16), memory=8),
        IterVAML(
            jaxeis.LinearGaussian(2, steps=30),
            planner=jaxeis.EIS(
                jaxeis.SparseSampling(1, 16), jaxeis.Grid(16), jaxeis.UniformStates(512)
            ),
            loss=vaml.Loss(itervaml=1, vaml=0.01, vagram=0.01, likelihood=0.01),
            rewards=lambda s, a: 3 * (abs(s) - 0.5) ** 2 - 0.1 * (a + 1),
            memory=8,
        ),
    ],
    ids=["fitted-q", "planner"],
)
@pytest.mark.slow
def test_a_two_player_game_from_fresh_data(key, loop):
    solution = loop.run(key, CaseStudy(), 25)
    assert oracles.case_error(solution.value) < 0.25 and solution.transitions == 26 * 512
    plan = jaxeis.SparseSampling(1)(key, solution.model, solution.value, [0.3, -0.7])
    assert plan.action.tolist() == [0, 4]


@pytest.mark.parametrize("ending", [0.0, 0.5])
@pytest.mark.slow
def test_endings_are_learned_and_time_limits_are_not_endings(key, ending):
    rng = np.random.default_rng(0)
    states, ended = rng.random(2000), rng.random(2000) < ending
    after = np.where(ended, np.nan, rng.random(2000))
    data = Transitions(states, [0] * 2000, [1] * 2000, after, ended)
    loop = IterVAML(jaxeis.LinearGaussian(steps=2), jaxeis.Grid(2))
    solution = loop.run(key, jaxeis.LoggedGame(states, 1, 0.9), 70, data)
    assert solution.value(0.5) == pytest.approx(1 / (1 - 0.9 * (1 - ending)), rel=0.06)


@pytest.mark.parametrize(
    "loop",
    [
        IterVAML(TabularModel()),
        pytest.param(IterVAML(None, jaxeis.Grid()), marks=pytest.mark.slow),
        pytest.param(IterVAML(jaxeis.LinearGaussian(steps=2)), marks=pytest.mark.slow),
    ],
)
def test_actions_that_the_log_lacks_are_never_chosen(key, loop, tmp_path):
    """Action 0 is logged in state 0 alone, at a cost of 3; action 1 in state 1, at 1; 2 never."""
    action = np.arange(4000) % 2
    states = action.astype(float) if not isinstance(loop.model, TabularModel) else action
    data = Transitions(states, action, 2 * action - 3, 1 - states)
    game = jaxeis.LoggedGame(states, 3, 0.5)
    jaxeis.save(tmp_path / "saved", loop.run(key, game, 15, data))
    solution = jaxeis.load(tmp_path / "saved", game)
    assert solution.action([0, 1]).tolist() == [0, 1]
    np.testing.assert_allclose(solution.value([0, 1]), [-14 / 3, -10 / 3], atol=0.05)
    assert solution.history["coverage"][-1] == pytest.approx(1 / 3)
    if loop.model:
        assert jaxeis.SparseSampling(2, 4)(key, solution.model, None, [0, 1]).action.tolist() == [
            0,
            1,
        ]
    assert loop.replace(support=0).run(key, game, 1, data).history["coverage"] == 1


def test_a_gaussian_model_learns_clipped_noise(key):
    states = np.random.default_rng(0).uniform(-1, 1, 4000)
    after = np.clip(0.5 * states + np.random.default_rng(1).normal(size=4000), -1, 1)
    data, game = Transitions(states, [0] * 4000, states, after), jaxeis.LoggedGame(states, 1, 1.0)
    model = IterVAML(jaxeis.LinearGaussian()).init(key, game, data).model
    on_edge = jaxeis.SparseSampling(1, 1000)(key, model, lambda x: abs(x) > 0.999, 0.0).value
    assert on_edge == pytest.approx(0.3173, abs=0.03)  # P(|N(0, 1)| > 1)


def test_refusals(key):
    for settings, words in [
        ({"regressor": jaxeis.NearestNeighbors()}, "no gradient"),
        ({"model": TabularModel(), "loss": "vagram"}, "real-valued"),
        ({"model": jaxeis.NeuralGaussian(samples=1)}, "samples >= 2"),
    ]:
        with pytest.raises(ValueError, match=words):
            IterVAML(**settings)
    game, (data, _) = jaxeis.TabularGame(*mdp(0)), logged(mdp(0), 1)
    for changes, words in [
        ({"action": data.action + 1}, "transition 1, the action"),
        ({"reward": data.reward * np.nan}, "transition 0, the reward"),
        ({"reward": data.reward[1:]}, "same batch shape"),
        ({"next_state": data.next_state + 50}, "outside 0 to 11"),
    ]:
        with pytest.raises(ValueError, match=words):
            IterVAML(TabularModel()).init(key, game, data._replace(**changes))
    with pytest.raises(TypeError, match="real-valued"):
        IterVAML().init(key, game, data)
