"""One small saved folder of every kind, made through documented calls alone.

`python -m tests.saved FOLDER` writes them, and their answers, with whichever jaxeis it imports.
Run it with the last release of each format; `test_formats.py` opens the results.
"""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxeis
from jaxeis import EIS, Checkpoint, Grid, IterVAML, SparseSampling, UniformStates, games

KEY, CASE, POINTS = jax.random.key(7), games.CaseStudy(), np.array([-1.0, -0.35, 0.2, 0.9])


class Fading(jaxeis.Game):
    """Coordinates that shrink and are shaken. Noise carries them far past the sampled box."""

    size: int
    discount: float = 0.5
    num_actions = 2
    noise = property(lambda self: jaxeis.Normal(self.size))

    def step(self, state, action, noise):
        return 0.6 * state + 0.4 * noise + 0.2 * action, state[0] - 0.05 * action

    def sample_state(self, key):
        return jax.random.uniform(key, (self.size,))


class Tariff(jaxeis.Game):
    """A game that holds a function, and names its mover in a field."""

    pay: Callable
    maximizer: Callable
    discount: float = 0.5
    num_actions = 2
    noise = None

    def step(self, state, action, noise):
        return -0.5 * state, self.pay(state) + action

    def sample_state(self, key):
        return jax.random.uniform(key, minval=-1, maxval=1)


def positive(state):
    return state > 0


def go_right(state):
    return 1


def log():
    rng = np.random.default_rng(3)
    state, action = rng.uniform(-1, 1, 200), rng.integers(2, size=200)
    after = np.clip(state + 0.3 * (2 * action - 1), -1, 1)
    return jaxeis.Transitions(state, action, -abs(state), after, after == 1)


def logged():
    return jaxeis.LoggedGame(log().state, num_actions=2, discount=0.8)


def own_network():
    from flax import nnx

    class Affine(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(1, 6, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.layer(x)[0], self.layer(x)[1:]

    return jaxeis.Neural(Affine(), steps=4)


def gymnax_game(name):
    import gymnax

    return jaxeis.from_gymnax(*gymnax.make(name))


def pgx_game():
    import pgx

    return jaxeis.from_pgx(pgx.make("tic_tac_toe"))


def lake():
    import gymnasium

    return jaxeis.from_gymnasium(gymnasium.make("FrozenLake-v1"))


def eis(regressor=Grid(6), explorer=UniformStates(64), search=SparseSampling(1, 4), **options):
    return EIS(search, regressor, explorer, **options)


SMALL_NETWORK = jaxeis.Neural(hidden=(4,), steps=4)
GAUSSIAN = jaxeis.NeuralGaussian(hidden=(3,), steps=3, warmup=3)
LINEAR = jaxeis.LinearGaussian(steps=3, warmup=3)


def starts(game):
    return jax.vmap(game.initial_state)(jax.random.split(KEY, 4))


class Kind(NamedTuple):
    """`make(game)` gives the thing, and `ask(thing, game)` its answers. `load` needs `parts`."""

    game: Callable
    make: Callable
    ask: Callable
    parts: Callable = lambda game: [game]


def solution(game, make, **options):
    def ask(found, game):
        states = starts(game)
        return [found.value(states), found.policy(states), found.error, found.transitions]

    return Kind(game, make, ask, **options)


def model(game, make):
    def ask(found, game):
        return [found.discount, SparseSampling(1, 64)(KEY, found, None, starts(game)).q]

    return Kind(game, make, ask)


def loop_state(game, loop, data=lambda: ()):
    def init(game):
        return loop.init(KEY, game, *data())

    def ask(state, game):
        found = loop.solution(*[KEY] * isinstance(loop, EIS), game, state)
        after = loop.step(KEY, game, state)[0]
        return [found.value(starts(game)), found.policy(starts(game)), after.iteration]

    return Kind(game, lambda game: loop.step(KEY, game, init(game))[0], ask, lambda x: [init(x)])


def ran(loop, *data):
    return lambda game: loop.run(KEY, game, 2, *data)


def solved(tolerance, budget=1e8):
    return lambda game: jaxeis.solve(KEY, game, tolerance, budget=budget)


def tiny_table():
    return games.garnet(states=6, actions=2, branching=3)


KINDS = {
    "grid": solution(games.CaseStudy, solved(0.1)),
    "grid-with-tails": solution(lambda: Fading(1), solved(0.1)),
    "network": solution(lambda: Fading(7), solved(0.01, 2e6)),
    "table": solution(tiny_table, jaxeis.value_iteration),
    "fixed-policy": solution(tiny_table, lambda game: jaxeis.value_iteration(game, policy=[1] * 6)),
    "enumerated": solution(lambda: games.Pig(5), solved(0.01)),
    "function-fields": solution(lambda: Tariff(jnp.cos, positive), ran(eis())),
    "function-fields-grid": solution(lambda: Tariff(jnp.cos, positive), solved(0.1, 1e6)),
    "function-fields-network": solution(lambda: Tariff(jnp.cos, positive), ran(eis(SMALL_NETWORK))),
    "neighbors": solution(games.CaseStudy, ran(eis(jaxeis.NearestNeighbors(3)))),
    "cells": solution(games.CaseStudy, ran(eis(Grid(6, interpolate=False)))),
    "own-network": solution(
        games.CaseStudy,
        lambda game: ran(eis(own_network()))(game),
        parts=lambda game: [game, own_network()],
    ),
    "gymnax": solution(lambda: gymnax_game("MountainCar-v0"), ran(eis())),
    "gymnax-lake": solution(lambda: gymnax_game("FrozenLake-misc"), ran(eis(SMALL_NETWORK))),
    "gymnasium": solution(lake, jaxeis.value_iteration),
    "pgx": solution(pgx_game, ran(eis(SMALL_NETWORK))),
    "logged": solution(logged, ran(IterVAML(GAUSSIAN, Grid(6)), log())),
    "fitted-q": solution(logged, ran(IterVAML(None, SMALL_NETWORK), log())),
    "planned": solution(games.CaseStudy, ran(IterVAML(LINEAR, planner=eis(), memory=2))),
    "low-rank": solution(tiny_table, ran(IterVAML(jaxeis.LowRankModel(2, steps=3), memory=2))),
    "gaussian-model": model(logged, lambda x: ran(IterVAML(GAUSSIAN, Grid(6)), log())(x).model),
    "tabular-model": model(
        tiny_table, lambda game: ran(IterVAML(jaxeis.TabularModel(), memory=2))(game).model
    ),
    "replay-state": loop_state(games.CaseStudy, eis(SMALL_NETWORK, replay=2)),
    "self-play-state": loop_state(games.CaseStudy, eis(explorer=jaxeis.BoltzmannPlay(64))),
    "cover-state": loop_state(games.CaseStudy, eis(explorer=jaxeis.CellCover(6, 4))),
    "vaml-state": loop_state(logged, IterVAML(GAUSSIAN, Grid(6)), lambda: [log()]),
}

# Runs that take a checkpoint. Each folder is left with the save from before its last iteration.
RUNS = {
    "eis-run": lambda at: eis().run(KEY, CASE, 3, checkpoint=at),
    "tree-run": lambda at: eis(search=jaxeis.GumbelMCTS(8)).run(KEY, CASE, 3, checkpoint=at),
    "puct-run": lambda at: eis(search=jaxeis.PUCT(8)).run(KEY, CASE, 3, checkpoint=at),
    "table-run": lambda at: eis().run(KEY, tiny_table(), 3, checkpoint=at),
    "function-run": lambda at: eis().run(KEY, Tariff(jnp.cos, positive), 3, checkpoint=at),
    "gymnax-run": lambda at: eis().run(KEY, gymnax_game("MountainCar-v0"), 3, checkpoint=at),
    "pgx-run": lambda at: eis(SMALL_NETWORK).run(KEY, pgx_game(), 3, checkpoint=at),
    "vaml-run": lambda at: IterVAML(LINEAR, Grid(6)).run(KEY, logged(), 3, log(), checkpoint=at),
    "evaluation-run": lambda at: IterVAML(None, Grid(6), policy=go_right).run(
        KEY, logged(), 3, log(), checkpoint=at
    ),
    "solve-run": lambda at: jaxeis.solve(KEY, Fading(7), 1e-6, budget=3e6, checkpoint=at),
}


def outcome(found):
    """The answers of a finished run."""
    return [found.value(starts(found.value.game)), found.history["transitions"]]


def write(folder):
    answers = {}
    for name, kind in KINDS.items():
        game = kind.game()
        jaxeis.save(folder / name, thing := kind.make(game))
        answers[name] = kind.ask(thing, game)
    for name, run in RUNS.items():
        answers[name] = outcome(run(Checkpoint(folder / name, every=1)))
        shutil.rmtree(max((folder / name).iterdir()))
    lines = [
        f"{json.dumps(name)}: {json.dumps([np.asarray(x, float).tolist() for x in parts])}"
        for name, parts in answers.items()
    ]
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
