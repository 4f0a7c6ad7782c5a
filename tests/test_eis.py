import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis
from jaxeis import EIS, SparseSampling
from jaxeis.explore import Explored
from jaxeis.games import CaseStudy, TicTacToe
from jaxeis.loop import add_count, read_count

from . import oracles
from .small import Dense


def test_case_study(key):
    solution = EIS().run(key, CaseStudy(), 35, tolerance=0.1)
    assert oracles.case_error(solution.value) <= solution.error <= 0.03
    assert oracles.case_error(solution.value) <= 0.015
    # The Boltzmann policy gives up 0.055 at each of a player's moves, or 0.15 in all.
    assert not solution.converged and "the policy earns less" in solution.message
    assert solution.history["transitions"][-1] == 35 * 2048 * 160 < solution.transitions
    # Q's gap between neighbouring actions, from the oracle, gives the Boltzmann policy.
    noise = np.random.default_rng(0).normal(size=200_000)
    moves = 0.1 * np.arange(1, 6)
    q = np.array(
        [0.8 * oracles.case_study()(np.clip(m - 0.3 + noise, -1.1, -0.1)).mean() - m for m in moves]
    )
    np.testing.assert_allclose(
        solution.policy(0.3), np.exp(10 * q) / np.exp(10 * q).sum(), atol=0.01
    )


@pytest.mark.slow
def test_a_sweep_is_one_compiled_call(key):
    def run(key, discount):
        solution = EIS().run(key, CaseStudy(discount), 25)
        return solution.value(oracles.CASE_STATES), solution.error

    discounts = [0.0, 0.5, 0.7]
    values, errors = jax.jit(jax.vmap(run))(jax.random.split(key, 3), jnp.array(discounts))
    for found, error, discount in zip(values, errors, discounts, strict=True):
        assert (
            oracles.case_error(lambda _, found=found: found, discount) <= max(error, 0.003) < 0.05
        )


def test_a_thousand_steps_compile_once_and_stay_on_the_device(key):
    eis = EIS(SparseSampling(1, 2), jaxeis.Grid(4), jaxeis.UniformStates(32))
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda *arguments: eis.step(*arguments), 1))
    games = [jax.device_put(CaseStudy(discount)) for discount in (0.5, 0.6)]
    state = step(key, games[0], eis.init(key, games[0]))[0]
    arrays = len(jax.live_arrays())
    with jax.transfer_guard("disallow"):
        for index in range(999):
            state = step(key, games[index % 2], state)[0]
    assert state.iteration == 1000 and len(jax.live_arrays()) <= arrays + 5


def test_counts_do_not_overflow():
    count = add_count(add_count((0, 0), 3 * 10**12 + 1), 2**30 - 1)
    assert read_count(count) == 3 * 10**12 + 2**30


@pytest.mark.parametrize(
    "eis",
    [
        EIS(
            jaxeis.FixedDepthMCTS(1, 64),
            jaxeis.NearestNeighbors(4),
            jaxeis.CellCover(6, 8),
            replay=2,
        ),
        EIS(
            jaxeis.PUCT(64, exact_leaves=True), jaxeis.Grid(), jaxeis.BoltzmannPlay(128, horizon=2)
        ),
        EIS(
            jaxeis.GumbelMCTS(64, exact_leaves=True),
            jaxeis.Neural(learning_rate=0.02),
            jaxeis.EpsilonGreedyPlay(128, horizon=2),
        ),
    ],
    ids=["fixed-neighbors-cover", "puct-grid-boltzmann", "gumbel-neural-greedy"],
)
@pytest.mark.slow
def test_parts_combine(key, eis):
    tables, game = (
        oracles.random_tables(2, discount=0.5),
        Dense(*oracles.random_tables(2, discount=0.5)),
    )
    state = eis.init(key, game)
    for key in jax.random.split(key, 12):  # noqa: B020
        state, _ = eis.step(key, game, state)
    values = jax.vmap(lambda s: state.model(game, s)[0][0])(jnp.arange(5))
    np.testing.assert_allclose(values, oracles.iterate(tables)[1][:5], atol=0.08)


def test_a_part_of_your_own_needs_only_the_protocol(key):
    class Fixed:
        def init(self, key, game):
            return Explored(jnp.arange(6, dtype=jnp.int32))

        def __call__(self, key, game, memory, logits):
            return self.init(key, game)

    tables = oracles.random_tables(4)
    solution = EIS(SparseSampling(1, temperature=0), jaxeis.Grid(interpolate=False), Fixed()).run(
        key, Dense(*tables), 50
    )
    np.testing.assert_allclose(solution.value(np.arange(6)), oracles.iterate(tables)[1], atol=1e-5)
    assert solution.converged


def test_a_grid_refuses_a_board(key):
    with pytest.raises(ValueError, match="use Neural"):
        EIS().init(key, TicTacToe())


def test_every_cell_is_filled(key):
    explorer, game = jaxeis.CellCover(10, 5), CaseStudy()
    explored = jax.jit(lambda: explorer(key, game, explorer.init(key, game).memory, None))()
    counts = np.histogram(explored.states, 22, (-1.1, 1.1))[0]
    assert explored.info["coverage"] == 1 and abs(np.delete(counts, [10, 11]) - 5).max() <= 1


def test_self_play_restarts_at_endings(key):
    explorer, game = jaxeis.EpsilonGreedyPlay(256), TicTacToe()
    boards = np.asarray(jax.jit(lambda: explorer.init(key, game).memory)())
    assert not jax.vmap(game.terminal)(boards).any()
    assert set(boards.sum(1)) == {0, 1} and set(abs(boards).sum(1)) == set(range(9))
