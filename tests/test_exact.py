import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxeis
from jaxeis import TabularGame, games, value_iteration

from . import oracles
from .small import Dense, game_of, maze


def values(game, **options):
    solution = value_iteration(game, **options)
    assert solution.converged, solution.message
    return np.asarray(solution.value(np.arange(game.num_states)), float), solution


def forest():
    p = np.zeros((3, 2, 3))
    p[:, 0] = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
    p[:, 1, 0] = 1
    return p, [[0, 0], [0, 1], [4, 2]], 0.9


def test_forest_in_every_format(key):
    p, r, discount = forest()
    lists = [sparse.csr_matrix(p[:, a]) for a in range(2)]
    for given in p, p.tolist(), jnp.asarray(p), sparse.coo_array(p.reshape(6, 3)), lists:
        found, _ = values(TabularGame(given, r, discount))
        np.testing.assert_allclose(found, [26.244, 29.484, 33.484], atol=1e-5)
    game = jax.device_put(TabularGame(p, r, discount))  # as after a jitted call
    np.testing.assert_allclose(values(game)[0], found, atol=1e-4)
    np.testing.assert_allclose(values(game.replace(rewards=np.ones((3, 2))))[0], 10, atol=1e-4)
    assert values(game.replace(discount=0))[0].tolist() == [0, 1, 4]
    plan = jaxeis.SparseSampling(2)(key, game, value_iteration(game).value, [0, 1, 2, 3, -1])
    np.testing.assert_allclose(plan.value, [*found, np.nan, np.nan], atol=1e-4)


def test_tables_can_be_traced(key):
    p, r, _ = forest()

    def value(r):
        return jaxeis.SparseSampling(2)(key, TabularGame(p, r, 0.5), None, 2).value

    np.testing.assert_allclose(jax.grad(value)(jnp.array(r, float))[2], [1.45, 0], atol=1e-6)


def test_puterman():
    p = [[[0.5, 0.5], [0, 1]], [[0, 1], [np.nan, 7]]]
    game = TabularGame(p, [[5, 10], [-1, np.nan]], 0.95, legal=[[1, 1], [1, 0]])
    np.testing.assert_allclose(values(game)[0], [-8.5714286, -20], atol=1e-5)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [(0, 0.9, 0), (1, 0.9, 10), (1, 0, 1), (1, 0.9999, 1e4), (0, 1, 0)],
)
def test_degenerate_bounds_and_rounding(reward, discount, expected):
    found, solution = values(TabularGame([[[1]]], [[reward]], discount))
    assert abs(found[0] - expected) <= solution.error <= 1e-6 * max(1, expected)


def test_a_slow_cycle():
    size, discount = 1500, 0.9999
    ring = sparse.csr_array((np.ones(size), (np.arange(size), (np.arange(size) - 1) % size)))
    found, solution = values(TabularGame(ring, (np.arange(size) == 0)[:, None], discount))
    assert (
        abs(found - discount ** np.arange(size) / (1 - discount**size)).max()
        <= solution.error
        < 1e-5
    )


@pytest.mark.parametrize("reward", [1, -1])
def test_a_loop_that_pays_for_ever(reward):
    solution = value_iteration(TabularGame([[[1]]], [[reward]], 1))
    assert not solution.converged and solution.error == np.inf
    assert "does not converge" in solution.message


def test_a_free_loop_beats_a_loss_but_not_a_gain():
    p = np.eye(3)[[[0, 1], [2, 2], [2, 2]]]
    for last, expected in (-2, 0), (2, 3):
        game = TabularGame(p, [[0, 1], [last, last], [0, 0]], 1, terminal=[0, 0, 1])
        assert values(game)[0][0] == expected


def test_gambler_ends_the_game(key):
    p, r, legal = np.zeros((101, 51, 101)), np.zeros((101, 51)), np.zeros((101, 51), bool)
    for capital in range(1, 100):
        for stake in range(min(capital, 100 - capital) + 1):
            p[capital, stake, capital + stake] += 0.4
            p[capital, stake, capital - stake] += 0.6
            r[capital, stake], legal[capital, stake] = 0.4 * (capital + stake == 100), True
    game = TabularGame(p, r, 1, legal=legal, terminal=np.isin(range(101), (0, 100)))
    found, solution = values(game)
    np.testing.assert_allclose(found[[25, 50, 75]], [0.16, 0.4, 0.64], atol=solution.error)
    assert solution.action(np.arange(1, 100)).min() > 0
    worthless = value_iteration(game.replace(rewards=0 * r))
    assert worthless.action(np.arange(1, 100)).min() > 0


@pytest.mark.parametrize("seed", range(40))
def test_random_games_are_within_the_bound(seed):
    tables = oracles.random_tables(
        seed, 12, discount=[0.5, 0.9, 0.99, 0.995][seed % 4], branching=1 + seed % 3
    )
    q, optimal = oracles.iterate(tables, 6000)
    for tolerance in None, 0.1:
        found, solution = values(TabularGame(*tables), tolerance=tolerance)
        assert abs(found - optimal).max() <= solution.error + 1e-9 <= (tolerance or 1e-4)
    chosen = np.asarray(value_iteration(TabularGame(*tables)).action(np.arange(11)))
    np.testing.assert_allclose(q[np.arange(11), chosen], optimal[:11], atol=1e-4)


def test_enumeration_and_policy_evaluation():
    tables = p, r, discount, _, legal, terminal = oracles.random_tables(3)
    np.testing.assert_allclose(
        value_iteration(Dense(*tables)).value(np.arange(6)), oracles.iterate(tables)[1], atol=1e-5
    )
    policy = legal / legal.sum(1, keepdims=True)
    expected = oracles.policy_value(
        p * ~terminal[:, None, None], r * ~terminal[:, None], discount, policy
    )
    for game, given in (
        (TabularGame(*tables), policy),
        (Dense(*tables), lambda s: jnp.asarray(policy)[s]),
    ):
        np.testing.assert_allclose(
            value_iteration(game, policy=given).value(np.arange(6)), expected, atol=1e-5
        )
    with pytest.raises(ValueError, match="legal actions"):
        value_iteration(TabularGame(*tables), policy=np.full((6, 3), 1 / 3))


@pytest.mark.parametrize(
    ("game", "expected"), [(games.Pig(2, (0, 1)), 4 / 7), (games.Pig(20), 0.6155585)]
)
def test_pig(key, game, expected):
    solution = value_iteration(game)
    assert abs(solution.value(game.initial_state(key)) - expected) <= solution.error + 5e-8 < 1e-5


def test_tic_tac_toe(key):
    game = games.TicTacToe()
    solution = value_iteration(game)
    assert solution.transitions == 9 * 5478 and solution.value(game.initial_state(key)) == 0
    assert np.isnan(solution.value(-np.eye(9)[0]))  # unreachable

    class Nodes(games.TicTacToe):
        """The value of random play, with these rewards, counts the tree's nodes."""

        def step(self, state, action, noise):
            empty = (state == 0).sum()
            paths = jnp.prod(jnp.where(jnp.arange(1, 10) >= empty, jnp.arange(1, 10), 1))
            return super().step(state, action, noise)[0], paths

    count = value_iteration(Nodes(), policy=lambda s: (s == 0) / jnp.maximum((s == 0).sum(), 1))
    assert 1 + count.value(game.initial_state(key)) == pytest.approx(549_946, abs=0.1)


def test_limits_are_refused():
    with pytest.raises(ValueError, match="max_states=500"):
        value_iteration(games.Pig(20), max_states=500)
    with pytest.raises(TypeError, match="discretize"):
        value_iteration(games.CaseStudy())
    with pytest.raises(TypeError, match="not under jit"):
        jax.jit(value_iteration)(games.garnet())


def test_malformed_tables_name_the_state_and_action():
    p, r, _ = forest()
    r = np.array(r, float)

    def changed(array, index, value):
        array = array.copy()
        array[index] = value
        return array

    def pointing_at(index):
        matrix = sparse.csr_array(p.reshape(6, 3))
        matrix.indices[5] = index
        return matrix

    for arguments, words in [
        ((changed(p, (1, 1, 0), 0.9), r), "state 1, action 1, the probabilities sum to 0.9"),
        ((changed(p, (1, 1), [2, -1, 0]), r), "state 1, action 1, a probability"),
        ((p, changed(r, (2, 0), np.nan)), "state 2, action 0, the reward is nan"),
        ((pointing_at(3), r), "state 1, action 1, a successor"),
        ((pointing_at(-1), r), "state 1, action 1, a successor"),
        ((p.swapaxes(0, 1), r), "must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            TabularGame(*arguments, 0.9)
    with pytest.raises(ValueError, match="State 1 is not terminal"):
        TabularGame(p, r, 0.9, legal=[[1, 1], [0, 0], [1, 1]])


def test_bundled_tables():
    assert games.four_rooms().num_states == 104
    found, solution = values(games.garnet(1, 2000, two_players=True))
    assert 0 < found.min() < found.max() < 10 and solution.error < 1e-5


def trap(**options):
    """0 earns 1 and stays, or earns 50 and risks 1, which leads only to the dead end 2."""
    p = np.zeros((3, 2, 3))
    p[0], p[1, :, 2] = [[1, 0, 0], [0.99, 0.01, 0]], 1
    return TabularGame(p, [[1, 50], [5, 5], [0, 0]], 0.9, legal=[[1, 1], [1, 1], [0, 0]], **options)


def test_a_table_avoids_its_dead_end():
    game = trap(initial=[1, 0, 0])
    assert game.legal(0).tolist() == [True, False]
    for same in game, jax.device_put(game), game.replace(initial=[1, 0, 0]):
        found, solution = values(same)
        np.testing.assert_allclose(found, [10, np.nan, np.nan], rtol=1e-6)
        assert solution.action([0, 1, 2]).tolist() == [0, -1, -1]
    np.testing.assert_allclose(values(game, policy=solution)[0], found, rtol=1e-6)
    assert values(game.replace(terminal=[0, 0, 1]))[0][0] == pytest.approx(50.045 / 0.109)
    with pytest.raises(ValueError, match="risks a dead end"):
        value_iteration(game, policy=np.array([1, 0, 0]))
    for options, words in [
        ({}, "State 2 is not terminal.*initial="),
        ({"initial": [0.5, 0.5, 0]}, "State 2 .* from the start 1"),
        ({"initial": [1, 0, 0], "maximizer": [0, 1, 1]}, "State 2 .* opponent .* state 0"),
    ]:
        with pytest.raises(ValueError, match=words):
            trap(**options)


def test_an_enumerated_game_avoids_its_dead_end():
    paths = {0: [(5, 1), (1, 50)], 1: [(2, 5)], 2: [(2, 0)]}
    game = maze(paths, 1, illegal=2)
    solution = value_iteration(game, starts=[0, 2])
    np.testing.assert_array_equal(solution.value([0, 1, 2, 5]), [1, np.nan, np.nan, 0])
    assert solution.action([0, 1, 2]).tolist() == [0, -1, -1]
    for refused, starts, words in [
        (game, None, "State 2 .* from the start 1"),
        (game, 2, "State 2 .* can start there"),
        (maze(paths, 1, minimizers=[0], illegal=2), 0, "State 2 .* opponent"),
    ]:
        with pytest.raises(ValueError, match=words):
            value_iteration(refused, starts=starts)


@pytest.mark.parametrize("row", [[0, 0], [0.5, 0.5], [np.nan, 7]])
def test_the_movers_worst_reward_is_an_illegal_action(row):
    p, r = [[[0.5, 0.5], [0, 1]], [[0, 1], row]], np.array([[5, 10], [-1, -np.inf]])
    for sign in 1, -1:
        game = TabularGame(p, sign * r, 0.95, maximizer=[sign > 0] * 2)
        np.testing.assert_allclose(sign * values(game)[0], [-8.5714286, -20], atol=1e-5)
    with pytest.raises(ValueError, match="state 1, action 1"):
        TabularGame(p, -r, 0.95)


def test_a_list_of_dense_arrays():
    p, r, discount = forest()
    by_action = [p[:, 0], p[:, 1]]
    for given in (
        by_action,
        tuple(map(jnp.array, by_action)),
        [p[:, 0], sparse.csr_array(p[:, 1])],
        list(p),
    ):
        found, _ = values(TabularGame(given, r, discount))
        np.testing.assert_allclose(found, [26.244, 29.484, 33.484], atol=1e-4)
    square, r = np.eye(2)[[[1, 1], [0, 0]]], [[0, 0], [1, 1]]
    with pytest.raises(ValueError, match=r"axis=1.*np.stack\(transitions\)"):
        TabularGame(list(square), r, 0.5)
    assert values(TabularGame(square.tolist(), r, 0.5))[0][0] == pytest.approx(2 / 3)
    assert values(TabularGame(list(np.eye(2)[[[0, 1], [1, 0]]]), r, 0.5))[0][0] == pytest.approx(1)


class Counted(jaxeis.Game):
    """The state is (moves so far, cell). Action 1 steps right, and pays 1, until cell 3."""

    discount: float = 0.5
    num_actions = 2
    noise = None

    def step(self, state, action, noise):
        return (self.tick(state[0]), state[1] + action), action

    def tick(self, count):
        return count + 1

    def terminal(self, state):
        return state[1] == 3

    def initial_state(self, key):
        return 0, 0


def test_a_counter_that_cannot_matter_is_ignored(tmp_path):
    jaxeis.save(tmp_path / "saved", value_iteration(Counted(), max_states=4))
    solution = jaxeis.load(tmp_path / "saved", Counted())
    assert solution.value((np.array([0, 70, 9]), np.array([0, 0, 2]))).tolist() == [1.75, 1.75, 1]


def test_a_counter_matters_to_a_policy_that_reads_it():
    class Parity(Counted):
        def tick(self, count):
            return 1 - count

    solution = value_iteration(Parity(), policy=lambda state: jnp.eye(2)[state[0]])
    assert solution.value((0, 0)) == 1 / 2 + 1 / 8 + 1 / 32


@pytest.mark.slow
def test_starts_with_a_long_tail_are_drawn_only_so_far():
    def sample(key):
        return jax.random.poisson(key, 3.0) * jax.random.geometric(jax.random.fold_in(key, 1), 0.02)

    solution = value_iteration(game_of(lambda x, *_: (x // 2, 1.0 * x), None, 0.5, 1, sample))
    assert solution.value(12) == 12 + 3 + 0.75 + 0.125
