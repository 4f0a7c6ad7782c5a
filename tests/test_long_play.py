"""The exact solver at and near discount 1: long games, sharp bounds and Ctrl-C."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxeis
from jaxeis import TabularGame, exact, graph, iterate, value_iteration
from jaxeis.core import INTERRUPTED

from . import oracles

NEARLY_ONE = 1 - 1e-7


def miss(solution, right):
    """The largest error, in float64, at the first states."""
    return abs(np.asarray(solution.value(np.arange(right.size)), float) - right.ravel()).max()


def moves(after, chance=1.0):
    """The matrix [S, S] that takes each state to `after` [S]."""
    size = len(after)
    return sparse.csr_array((np.full(size, chance), (np.arange(size), after)), (size, size))


def shop(discount, wait=0.0, restart=False, periods=100):
    """Offer one of three goods, with 10 units of each; and the first period's values [11, 11, 11].

    The clock stands still with chance `wait`. With `restart`, a fourth, bad action starts again.
    """
    offers = (0.3, 50), (0.5, 30), (0.7, 20)
    time, *stocks = np.indices((periods + 1, 11, 11, 11)).reshape(4, -1)
    here = np.arange(len(time))
    later, matrices, rewards = here + 1331 * (time < periods), [], []
    for stock, stride, (chance, price) in zip(stocks, (121, 11, 1), offers, strict=True):
        moved = moves(later - stride * (stock > 0), chance) + moves(later, 1 - chance)
        matrices.append(((1 - wait) * moved + moves(here, wait)).astype(np.float32))
        rewards.append(chance * price * (stock > 0))
    if restart:
        matrices, rewards = [*matrices, moves(0 * here + 1330)], [*rewards, 0 * here - 2000]
    values, fewer = np.zeros((11, 11, 11)), np.maximum(np.arange(11) - 1, 0)
    for _ in range(periods):
        q = [
            rewards[k][:1331].reshape(values.shape)
            + discount * (1 - wait) * (chance * values.take(fewer, k) + (1 - chance) * values)
            for k, (chance, _) in enumerate(offers)
        ]
        values = np.max(q, 0) / (1 - discount * wait)
    return TabularGame(matrices, np.stack(rewards, 1), discount, terminal=time == periods), values


@pytest.mark.parametrize(
    "settings", [(1,), (NEARLY_ONE,), (1, 0.2), (NEARLY_ONE, 0.2), (1, 0, True)], ids=str
)
def test_a_clock_is_solved_backwards(key, settings):
    game, right = shop(*settings)
    solution = jaxeis.solve(key, game)
    assert miss(solution, right) <= solution.error < 1e-3
    assert solution.converged


SIZE = 4000
HERE = np.arange(SIZE + 1)
LEFT, STAY, RIGHT = (moves(np.clip(HERE + step, 0, SIZE)) for step in (-1, 0, 1))
FAIR = (LEFT + RIGHT) / 2
TO_THE_END = SIZE * (SIZE + 1.0) - HERE * (HERE + 1.0)  # steps of a fair walk that reflects at 0


@pytest.mark.parametrize(
    ("matrices", "rewards", "ends", "maximizer", "right"),
    [
        ([moves(0 * HERE + SIZE), RIGHT], [0.5, HERE == SIZE - 1], [SIZE], True, HERE < SIZE),
        ([LEFT, RIGHT], [-1, -1], [SIZE], True, HERE - SIZE),
        ([LEFT, RIGHT], [np.sign(HERE - 3000)] * 2, [3000], HERE < 3000, HERE - 3000),
        ([FAIR], [1], [0, SIZE], True, HERE * (SIZE - HERE)),
        ([STAY, FAIR], [-0.01, -1], [SIZE], True, -TO_THE_END),
    ],
    ids=["stop-or-go", "left-or-right", "two-players", "fair", "dear-but-finite"],
)
def test_a_long_walk_ends(matrices, rewards, ends, maximizer, right):
    rewards = np.stack([np.broadcast_to(reward, HERE.shape) for reward in rewards], 1)
    maximizer = np.broadcast_to(maximizer, HERE.shape)
    game = TabularGame(matrices, rewards, 1, maximizer, terminal=np.isin(HERE, ends))
    solution = value_iteration(game, max_iterations=500)
    assert solution.converged
    assert miss(solution, right) <= solution.error <= 1e-5 * abs(right).max()


def layered(seed, discount):
    """Random two-player tables whose moves lead forward, but for a few short steps back."""
    rng, size = np.random.default_rng(seed), 40
    _, r, _, maximizer, legal, terminal = oracles.random_tables(seed, size)
    p = np.zeros((size, 3, size))
    for state, action in np.ndindex(size, 3):
        back = -rng.integers(3) if rng.random() < 0.1 * (seed % 3) else 2
        after = np.clip(state + np.array([back, *rng.integers(1, 6, 2)]), 0, size - 1)
        np.add.at(p[state, action], after, rng.dirichlet([2, 4, 4]))
    return p, 1000 * r, discount, maximizer, legal, terminal


@pytest.mark.parametrize("seed", range(18))
def test_the_bound_covers_stages_and_rounded_inputs(seed, monkeypatch):
    monkeypatch.setattr(graph, "STAGE", 4)
    tables = p, r, *rest = layered(seed, [1, NEARLY_ONE][seed % 2])
    right = oracles.iterate(tables, 500)[1]
    solved = iterate.solve_table(TabularGame(*tables).table(), rest[0], 0.0, 100)
    assert abs(solved.values - right).max() <= solved.error < 1e-6 and solved.horizon < 200
    solution = value_iteration(TabularGame(p.astype(np.float32), r.astype(np.float32), *rest))
    assert miss(solution, right) <= solution.error < 0.005


def test_an_exact_solution_in_the_thousands_has_converged(key):
    class Stock(jaxeis.Game):
        """Earn 10 for each unit held. One is lost, or none; an absurd action is never taken."""

        discount: float = 0.99
        num_actions = 2
        noise = jaxeis.Choice([0.9, 0.1])

        def step(self, state, action, noise):
            return jnp.maximum(state - noise, 0), jnp.where(action == 1, -1e6, 10.0 * state)

        def initial_state(self, key):
            return 15

    right = 0.0
    for units in range(1, 16):
        right = (10 * units + 0.099 * right) / (1 - 0.891)
    solution = jaxeis.solve(key, Stock())
    assert solution.converged and abs(float(solution.value(15)) - right) <= solution.error


def test_the_bound_covers_rewards_that_cancel():
    class Bet(jaxeis.Game):
        discount: float = 0.5
        num_actions = 1
        noise = jaxeis.Choice([0.1, 0.9])

        def step(self, state, action, noise):
            return state, jnp.where(noise == 0, 9e6, -1e6)

        def initial_state(self, key):
            return 0

    solution = value_iteration(Bet())
    assert abs(solution.value(0)) <= solution.error < 1


def press_ctrl_c(monkeypatch, module, name, call):
    """Interrupt this call, counted from 0, of a function."""
    function, calls = getattr(module, name), iter(range(10**6))

    def pressed(*arguments, **options):
        if next(calls) == call:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, pressed)


@pytest.mark.parametrize("discount", [0.9, NEARLY_ONE, 1])
def test_ctrl_c_returns_the_values_so_far_and_they_resume(monkeypatch, discount):
    monkeypatch.setattr(graph, "STAGE", 4)
    tables = layered(2, discount)
    game, right = TabularGame(*tables), oracles.iterate(tables, 500)[1]
    press_ctrl_c(monkeypatch, iterate, "accumulate", 1)
    cut = value_iteration(game)
    so_far = np.asarray(cut.value(np.arange(40)))
    assert cut.message == INTERRUPTED and not cut.converged and so_far.any()
    assert 0.01 < abs(so_far - right).max() <= cut.error and np.isinf(cut.error) == (discount == 1)
    resumed = exact.solve_reached(game, exact.finite_form(game), start=so_far)
    assert miss(resumed, right) <= resumed.error < 0.005


def test_a_start_at_the_answer_needs_one_look():
    tables = oracles.random_tables(0)
    game, right = TabularGame(*tables), oracles.iterate(tables)[1]
    solution = exact.solve_reached(game, exact.finite_form(game), start=right)
    assert solution.converged and len(solution.history["residual"]) == 1


def test_ctrl_c_during_enumeration_knows_nothing(key, monkeypatch, tmp_path):
    game = jaxeis.games.Pig(5)
    press_ctrl_c(monkeypatch, jaxeis.reach, "_visit", 1)
    jaxeis.save(tmp_path / "empty", value_iteration(game))
    solution, start = jaxeis.load(tmp_path / "empty", game), game.initial_state(key)
    assert solution.message == INTERRUPTED and solution.error == np.inf and not solution.converged
    assert np.isnan(solution.value(start)) and solution.action(start) == -1
