import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis
from jaxeis.games import TicTacToe

from . import oracles
from .small import Dense, table


def test_play_matches_the_exact_value(key):
    tables = oracles.random_tables(0)
    game = Dense(*tables)
    outcome = jaxeis.play(key, game, jaxeis.value_iteration(game), starts=[0] * 4000)
    assert abs(outcome.mean - oracles.iterate(tables)[1][0]) < 3 * outcome.standard_error < 0.05


def test_random_tic_tac_toe_and_a_search_against_it(key):
    outcome = jaxeis.play(key, TicTacToe(), None, episodes=8000)
    assert abs(outcome.mean - (737 - 363) / 1260) < 3 * outcome.standard_error
    assert jaxeis.play(key, TicTacToe(), None, jaxeis.SparseSampling(2)).mean < -0.4
    assert np.isnan(jaxeis.play(key, TicTacToe(), lambda s: 0, episodes=2).mean)


@pytest.mark.slow
def test_exploitability(key):
    tables = p, r, discount, maximizer, legal, terminal = oracles.random_tables(5, discount=0.3)
    game, actions = jaxeis.TabularGame(*tables), legal.argmax(1)
    fixed = np.eye(3, dtype=bool)[actions]
    high, low = (
        oracles.iterate(
            (p, r, discount, maximizer, np.where(free[:, None], legal, fixed), terminal)
        )[1]
        for free in (maximizer, ~maximizer)
    )
    gap = (high - low)[:5].mean()
    assert jaxeis.exploitability(key, game, actions) == (pytest.approx(gap, abs=1e-5), 0)
    assert jaxeis.exploitability(key, game, jaxeis.value_iteration(game)).mean < 1e-6
    search = jaxeis.SparseSampling(2, 8)
    estimate = jaxeis.exploitability(
        key, game, lambda s: jnp.asarray(actions)[s], search, episodes=2000, steps=8
    )
    assert gap > 0.1 and abs(estimate.mean - gap) < 0.02 + 3 * estimate.standard_error


def test_bellman_residual(key):
    tables, values = oracles.random_tables(1), np.array([1.0, 2, 3, 4, 5, 0])
    residual = jaxeis.bellman_residual(key, Dense(*tables), table(values), np.arange(6))
    np.testing.assert_allclose(residual, oracles.backup(*tables, values)[1] - values, atol=1e-5)


def test_an_endless_game_needs_a_search_for_its_gap(key):
    with pytest.raises(ValueError, match="Pass a search"):
        jaxeis.exploitability(key, jaxeis.games.CaseStudy(), lambda state: 0)
