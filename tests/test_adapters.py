import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
from flax import struct
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnax.environments import environment, spaces
from gymnax.wrappers import purerl

import jaxeis
from jaxeis import rules

pytestmark = pytest.mark.usefixtures("foreign")


def mostly_slow(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


REFUSED = {"kuhn_poker": "hidden", "leduc_holdem": "hidden", "sparrow_mahjong": "3 players"}
PGX = [name for name in pgx.available_envs() if name not in REFUSED]


@pytest.mark.parametrize("name", mostly_slow(PGX, ["tic_tac_toe"]))
def test_pgx_replays(key, name):
    env = pgx.make(name)
    game = jaxeis.from_pgx(env)
    assert "minatar" in name or (game.noise is not None) == (name in ("2048", "backgammon"))
    theirs = jax.jit(env.step)
    ours = jax.jit(lambda s, a, k: rules.step(game, s, a, None if game.noise is None else k))
    real = state = jax.jit(env.init)(key)
    rng = np.random.default_rng(0)
    for step_key in jax.random.split(key, 60):
        assert game.maximizer(state) == (real.current_player == 0)
        action = jnp.int32(rng.choice(np.flatnonzero(game.legal(state))))
        real, (state, reward) = theirs(real, action, step_key), ours(state, action, step_key)
        np.testing.assert_array_equal(game.features(state), real.observation.ravel())
        assert reward == real.rewards[0] and game.terminal(state) == real.terminated
        if real.terminated:
            break
    plan = jax.eval_shape(lambda s: jaxeis.GumbelMCTS(4)(key, game, None, s), state)
    assert plan.q.shape == (env.num_actions,)


@pytest.mark.parametrize(("name", "words"), REFUSED.items())
def test_pgx_refusals(name, words):
    with pytest.raises(ValueError, match=words):
        jaxeis.from_pgx(pgx.make(name))


def test_pgx_tic_tac_toe_is_a_draw_whoever_starts(key):
    game = jaxeis.from_pgx(pgx.make("tic_tac_toe"))
    solution, starts = jaxeis.solve(key, game), rules.sample(key, game, 8)
    assert len(set(starts.current_player.tolist())) == 2
    assert solution.converged and abs(solution.value(starts)).max() < 1e-9


GYMNAX = [name for name in gymnax.registered_envs if "MNIST" not in name]  # a download


@pytest.mark.parametrize(
    "name", mostly_slow(GYMNAX, ["CartPole-v1", "Pendulum-v1", "Catch-bsuite"])
)
def test_gymnax_replays(key, name):
    env, params = gymnax.make(name)
    game = jaxeis.from_gymnax(env, params)
    theirs = jax.jit(lambda s, a, k: env.step_env(k, s, game.actions[a], params)[1:4])
    ours = jax.jit(lambda s, a, k: rules.step(game, s, a, None if game.noise is None else k))
    real = state = jax.tree.map(lambda x: x[0], rules.sample(key, game, 1, initial=True))
    assert not game.terminal(state)
    actions = np.random.default_rng(0).integers(
        game.num_actions, size=min(40, params.max_steps_in_episode - 1)
    )
    for index, action in enumerate(actions):
        arguments = jnp.int32(action), jax.random.key(index)
        (real, paid, done), (state, reward) = theirs(real, *arguments), ours(state, *arguments)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), state, real)
        assert reward == pytest.approx(float(paid), abs=1e-5) and game.terminal(state) == done
        if done:
            break
    plan = jax.eval_shape(
        lambda s: jaxeis.SparseSampling(2, 2)(key, game, lambda x: game.features(x).sum(), s), state
    )
    assert plan.q.shape == (game.num_actions,)


def test_gymnax_time_limits_are_not_endings(key):
    env, params = gymnax.make("MountainCar-v0")
    game = jaxeis.from_gymnax(env, params.replace(max_steps_in_episode=5), 0.9)
    assert jaxeis.play(key, game, lambda s: 1, episodes=2).mean == pytest.approx(-10, abs=1e-4)
    positions = rules.sample(key, game, 1000).position
    assert positions.min() < -1.1 and positions.max() > 0.45


def test_gymnax_action_grids():
    env, params = gymnax.make("Pendulum-v1")
    assert jaxeis.from_gymnax(env, params, actions=3).actions.tolist() == [[-2], [0], [2]]
    assert jaxeis.from_gymnax(env, params, actions=[-1, 1]).num_actions == 2


@pytest.mark.parametrize(
    ("name", "discounted", "undiscounted"),
    [
        ("FrozenLake-v1", 0.542026, 14 / 17),
        ("FrozenLake8x8-v1", 0.414640, 1),
        ("Taxi-v4", 6.327464, 7.93),
        ("CliffWalking-v1", -12.247898, -13),
    ],
)
def test_gymnasium_start_values(name, discounted, undiscounted):
    env = gymnasium.make(name)
    start = env.unwrapped.initial_state_distrib
    for discount, expected in (0.99, discounted), (1, undiscounted):
        solution = jaxeis.value_iteration(jaxeis.from_gymnasium(env, discount))
        assert solution.converged
        assert np.asarray(solution.value(np.arange(len(start)))) @ start == pytest.approx(
            expected, abs=2e-6
        )


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4", "CliffWalkingSlippery-v1"])
def test_gymnasium_replays(name):
    env = gymnasium.make(name)
    game, rng = jaxeis.from_gymnasium(env), np.random.default_rng(0)
    rows, state = game.table().transitions, env.reset(seed=0)[0]
    for action in rng.integers(game.num_actions, size=300).tolist():
        after, _, ended, cut, _ = env.step(action)
        assert rows[action * game.num_states + state, game.num_states - 1 if ended else after] > 0
        state = env.reset()[0] if ended or cut else after


def test_gymnasium_needs_a_table():
    with pytest.raises(TypeError, match="no transition table"):
        jaxeis.from_gymnasium(gymnasium.make("CartPole-v1"))


def lake_value(env):
    return jaxeis.value_iteration(jaxeis.from_gymnasium(env, 1.0)).value(0)


def test_gymnasium_reward_wrappers_apply_in_order_to_each_outcome():
    lake = wrappers.FlattenObservation(
        wrappers.RecordEpisodeStatistics(gymnasium.make("FrozenLake-v1"))
    )
    larger = wrappers.TransformReward(lake, lambda reward: 5 * reward**2)
    assert lake_value(larger) == pytest.approx(5 * 14 / 17)
    assert lake_value(wrappers.ClipReward(larger, 0, 2)) == pytest.approx(2 * 14 / 17)


def test_gymnasium_wrappers_that_change_the_problem_are_refused():
    class Hurried(wrappers.TimeLimit):
        def step(self, action):
            return super().step(0)

    lake, rng = gymnasium.make("FrozenLake-v1"), np.random.default_rng(0)
    for env in (
        wrappers.StickyAction(lake, 0.5),
        wrappers.NormalizeReward(lake),
        wrappers.TransformAction(lake, lambda action: 3 - action, lake.action_space),
        wrappers.TransformReward(lake, lambda reward: reward + rng.normal()),
        Hurried(lake, 5),
    ):
        with pytest.raises(ValueError, match=type(env).__name__):
            jaxeis.from_gymnasium(wrappers.TimeLimit(env, 9))
    with pytest.raises(ValueError, match="fickle_passenger"):
        jaxeis.from_gymnasium(gymnasium.make("Taxi-v4", fickle_passenger=True))


def test_a_gymnasium_step_must_follow_the_table():
    class Bonus(FrozenLakeEnv):  # at a goal that random play all but never finds
        def step(self, action):
            state, reward, *rest = super().step(action)
            return state, 10 * reward, *rest

    class Grippy(FrozenLakeEnv):  # only outcomes that the table lists, but not by its odds
        def step(self, action):
            _, self.s, reward, ended = self.P[self.s][action][-1]
            return self.s, reward, ended, False, {}

    for env in Bonus(map_name="8x8"), Grippy():
        with pytest.raises(ValueError, match=f"{type(env).__name__} does not follow its table"):
            jaxeis.from_gymnasium(env)


def test_a_faithful_gymnasium_step_is_tried_on_a_silent_copy():
    class Logged(FrozenLakeEnv):
        def step(self, action):
            self.log.append(action)
            return super().step(action)

        def render(self):
            pytest.fail("rendered")

    env = Logged()
    env.reset(seed=1)
    env.log, env.render_mode, env.window_surface = [], "human", (x for x in ())  # has no copy
    stream = env.np_random.bit_generator.state
    assert lake_value(env) == pytest.approx(14 / 17)
    assert (env.log, env.s, env.np_random.bit_generator.state) == ([], 0, stream)


@struct.dataclass
class Place:
    time: int
    cell: int


class Corridor(environment.Environment):
    """Action 1 steps right and pays 1. Only `step_env` says that cell 3 is the end."""

    def step_env(self, key, state, action, params):
        after = Place(state.time + 1, state.cell + action)
        return after.cell, after, 1.0 * action, self.over(after, params), {}

    def over(self, state, params):
        return state.cell == 3

    def reset_env(self, key, params):
        return 0, Place(0, 0)

    def action_space(self, params):
        return spaces.Discrete(2)


class TimedCorridor(Corridor):
    def over(self, state, params):  # as before gymnax 1
        return jnp.logical_or(state.cell == 3, state.time >= params.max_steps_in_episode)


class MarkedCorridor(TimedCorridor):
    is_terminal = TimedCorridor.over


@pytest.mark.parametrize("kind", [Corridor, TimedCorridor, MarkedCorridor])
def test_a_finite_gymnax_task_is_solved_exactly(key, kind):
    env = purerl.LogWrapper(purerl.FlattenObservationWrapper(kind()))
    game = jaxeis.from_gymnax(env, environment.EnvParams(2), 0.5)
    solution = jaxeis.value_iteration(game, max_states=4)
    assert solution.value(game.initial_state(key)) == 1.75
    if kind is MarkedCorridor:
        assert game.terminal(Place(0, 3)) and solution.value(Place(50, 2)) == 1


@pytest.mark.skipif("FrozenLake-misc" not in GYMNAX, reason="needs gymnax 1")
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # gymnax imported under x64
def test_gymnax_lake_without_slipping(key):
    game = jaxeis.from_gymnax(*gymnax.make("FrozenLake-misc", is_slippery=False))
    start = game.initial_state(key)
    assert jaxeis.value_iteration(game, max_states=16).value(start) == pytest.approx(0.99**5)
    assert game.terminal(start.replace(position=5))


@pytest.mark.parametrize("clocked", [True, False])
def test_only_a_one_step_task_ends_by_the_clock(key, clocked):
    class Constant(Corridor):
        def is_terminal(self, state, params):
            return jnp.array(clocked)

    game = jaxeis.from_gymnax(Constant(), environment.EnvParams())
    start = game.initial_state(key)
    assert not game.terminal(start) and game.terminal(start.replace(time=1)) == clocked
    ends = jax.jit(
        lambda game, time: rules.varies(lambda t: game.terminal(start.replace(time=t)), time)
    )
    assert ends(game, jnp.int32(0)) == clocked


def test_a_replaced_gymnax_step_or_reset_is_refused():
    class Doubled(MarkedCorridor):
        def step(self, *arguments):
            raise AssertionError

    class Restarted(purerl.LogWrapper):
        def reset(self, *arguments):
            raise AssertionError

    cart, params = gymnax.make("CartPole-v1")
    sticky = (
        [purerl.StickyActionWrapper(cart, 0.9)] if hasattr(purerl, "StickyActionWrapper") else []
    )
    for env in Doubled(), Restarted(cart), *sticky:
        with pytest.raises(ValueError, match=f"{type(env).__name__} replaces"):
            jaxeis.from_gymnax(purerl.LogWrapper(env), params)
