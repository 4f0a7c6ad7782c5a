"""Code that reads something which then changes, as it does in a notebook."""

import pickle
import types
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis
from jaxeis.freeze import freeze

from .small import Drift, game_of

PAY = 1.0


class Paying(jaxeis.Game):
    source: Callable
    discount: float = 0.5
    num_actions = 2
    noise = None

    def step(self, state, action, noise):
        return state, self.source(jnp.ones(1)).sum() * (1 - 2 * action)

    def sample_state(self, key):
        return jax.random.randint(key, (), 0, 2)


def a_global(monkeypatch):
    return Paying(lambda x: PAY * x), lambda: monkeypatch.setitem(globals(), "PAY", -3.0)


def a_module(monkeypatch):
    settings = types.ModuleType("settings")
    settings.pay = 1.0
    return Paying(lambda x: settings.pay * x), lambda: setattr(settings, "pay", -3.0)


def an_array(monkeypatch):
    array = np.ones(1)
    return Paying(lambda x: array * x), lambda: array.fill(-3)


def an_object(monkeypatch):
    class Price:
        pay = 1.0

        def __call__(self, x):
            return self.pay * x

    return Paying(price := Price()), lambda: setattr(price, "pay", -3.0)


def a_class(monkeypatch):
    class Fixed(Paying):
        pay = 1.0

        def step(self, state, action, noise):
            return state, self.pay * (1 - 2 * action)

    return Fixed(None), lambda: setattr(Fixed, "pay", -3.0)


def a_network(monkeypatch):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    return Paying(layer), lambda: layer.kernel.set_value(jnp.full((1, 1), -3.0, jnp.float32))


def one_reward(key, game):
    loop = jaxeis.EIS(jaxeis.SparseSampling(1), jaxeis.Grid(2), jaxeis.UniformStates(8))
    return loop.step(key, game, loop.init(key, game))[1]["change"]


CALLS = {
    "search": lambda key, game: jaxeis.SparseSampling(1)(key, game, None, 0).value,
    "tree": lambda key, game: jaxeis.GumbelMCTS(2)(key, game, None, 0).q.max(),
    "exact": lambda key, game: jaxeis.value_iteration(game).value(0) / 2,
    "solve": lambda key, game: jaxeis.solve(key, game).value(0) / 2,
    "play": lambda key, game: abs(jaxeis.play(key, game, lambda x: 0, steps=1).mean),
    "residual": lambda key, game: jaxeis.bellman_residual(key, game, None, 0),
    "eis": one_reward,
}


@pytest.mark.parametrize(
    ("kind", "call"),
    [(a_global, call) for call in CALLS]
    + [(kind, "search") for kind in (a_module, an_array, an_object, a_class, a_network)],
)
def test_a_change_is_seen(key, monkeypatch, kind, call):
    game, change = kind(monkeypatch)
    assert CALLS[call](key, game) == pytest.approx(1)
    change()
    assert CALLS[call](key, game) == pytest.approx(3)


def test_a_solution_keeps_the_game_that_it_solved(key):
    settings = {"best": 0}
    game = game_of(lambda x, action, _: (x / 2, 1.0 * (action == settings["best"])))
    first = jaxeis.solve(key, game, budget=1e6)
    settings["best"] = 1
    assert (first.action(0.5), jaxeis.solve(key, game, budget=1e6).action(0.5)) == (0, 1)


def test_a_change_that_does_not_matter_compiles_nothing():
    settings = types.SimpleNamespace(pay=1.0, calls=0)
    game = Paying(lambda x: settings.pay * x)
    before = jax.tree.structure(freeze(game))
    settings.calls += 1
    assert jax.tree.structure(freeze(game)) == before


def test_a_value_that_calls_a_rebound_jitted_function(key):
    def value(state):
        return network(state)

    for level in 0.0, 8.0:
        network = jax.jit(lambda state, weights=jnp.full(2, level): weights.mean() + 0 * state)
        assert jaxeis.SparseSampling(1, 2)(key, Drift(), value, 0.0).value == level / 2


def test_a_game_may_close_over_a_tracer(key):
    def planned(pay):
        return jaxeis.SparseSampling(1)(key, Paying(lambda x: pay * x), None, 0).value

    assert jax.jit(jax.grad(planned))(2.0) == 1 and jax.vmap(planned)(
        jnp.array([2.0, -3])
    ).tolist() == [2, 3]


def test_a_solution_can_be_pickled(key):
    solution = jaxeis.solve(key, Drift(), budget=1e6)
    assert pickle.loads(pickle.dumps(solution)).value(0.5) == solution.value(0.5)


def test_players_are_kept_apart_if_the_mover_is_a_field(key):
    class Turns(jaxeis.Game):
        maximizer: Callable
        discount: float = 0.0
        num_actions = 2
        noise = None
        step = lambda self, state, action, noise: (state, action)  # noqa: E731
        features = lambda self, state: state[0]  # noqa: E731
        sample_state = lambda self, key: jax.random.uniform(key, (2,))  # noqa: E731

    solution = jaxeis.EIS().run(key, Turns(lambda state: state[1] > 0.5), 1)
    np.testing.assert_allclose(solution.value([[0.3, 0.9], [0.3, 0.1]]), [1, 0], atol=1e-3)
