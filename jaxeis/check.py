"""Find the usual mistakes in a game before they become wrong answers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import backup, batch, rules
from .core import Game, State
from .freeze import freeze
from .noise import Choice
from .quadrature import exact_outcomes
from .seeds import Seed, as_key, pick

STATES, MOVES = 256, 8
CALLS = 2 * STATES * MOVES  # of the simulator, in `check_play` or `is_random`


def check_game(game: Game, key: Array | None = None) -> None:
    """Raise an error that names the method and the fix, if short random episodes show a fault.

    It checks shapes and dtypes, that `step` is pure, that rewards, features and probabilities
    are sound, and that live states have a legal action. `solve` calls it for you.
    """
    check_traces(game)
    key, game = jax.random.key(0) if key is None else as_key(key), freeze(game)
    check_play(game, key, dead_ends=may_be_finite(key, game))


def check_play(game: Game, key: Array, dead_ends: bool) -> None:
    """With `dead_ends`, a state may lack a legal action: the exact solver steers clear of it."""
    name = type(game).__name__
    jax.eval_shape(lambda: rules.sample(key, game, 1, initial=True))
    seen, again = (_episodes(key, game, 0) for _ in range(2))
    if not np.array_equal(seen["reward"], again["reward"], equal_nan=True):
        raise _impure(game)
    stuck = ~seen["legal"].any(1)
    sums = seen["chances"].sum(1)
    improper = (seen["chances"] < 0).any(1) | ~(abs(sums - 1) < 1e-4)
    for faulty, method, shown, fix in (
        (
            stuck & (not dead_ends or stuck[:STATES].all()),
            "legal",
            "legal",
            "allow an action, or make the state terminal",
        ),
        (~np.isfinite(seen["features"]).all(1), "features", "features", "keep states finite"),
        (improper, "noise", "chances", "Choice needs probabilities that sum to 1, not {:g}"),
        (~np.isfinite(seen["reward"]), "step", "reward", "keep rewards finite, or use legal"),
    ):
        for row in np.flatnonzero(faulty & seen["live"] & (~stuck | (method == "legal")))[:1]:
            action = f", action {seen['action'][row]}" if method in ("step", "noise") else ""
            raise ValueError(
                f"{name}.{method} gave {seen[shown][row]} in state "
                f"{rules.show_state(seen['state'], row)}{action}; {fix.format(sums[row])}."
            )


def _impure(game: Game) -> ValueError:
    return ValueError(
        f"{type(game).__name__}.step gave different results for the same input, with noise = "
        f"{game.noise}. Take all randomness from its third argument, and declare it as `noise`."
    )


def check_traces(game: Game) -> None:
    """Randomness from NumPy or Python is frozen by tracing, so two traces differ."""
    if rules.holds_key(game):
        raise TypeError(
            f"{type(game).__name__}'s states hold a PRNG key, so their futures are fixed and no "
            "two are alike; draw from step's `noise` instead."
        )
    spec = rules.state_spec(freeze(game))
    game._validate()

    def trace() -> Any:
        def one(state: State, action: Array, word: Array) -> Any:
            return backup.simulate(game, state, action, Seed(word, word))

        return jax.make_jaxpr(one)(spec, np.int32(0), np.uint32(0))

    try:
        first, again = trace(), trace()
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"A method of {type(game).__name__} needs a traced value as a Python one. Use "
            "jnp.where in place of `if`, and annotate sizes as int."
        ) from error
    except TypeError as error:
        if game.noise is None and "None" in str(error):
            raise TypeError(
                f"{type(game).__name__}.step uses its noise, but noise = None declares the game "
                "deterministic. Declare Key(), Normal(), Uniform() or Choice(...)."
            ) from error
        raise
    pairs = zip(first.consts, again.consts, strict=False)
    if str(first) != str(again) or not all(a is b or ((a == b) | (a != a)).all() for a, b in pairs):
        raise _impure(game)


def is_random(key: Array, game: Game) -> bool:
    """Whether the noise changes anything in a few short episodes; it may be declared but idle."""
    runs = (_episodes(key, game, stream) for stream in range(2))
    seen, other = (batch.take(run, run["live"]) for run in runs)
    return game.noise is not None and not jax.tree.all(jax.tree.map(np.array_equal, seen, other))


def _episodes(key: Array, game: Game, stream: int) -> dict[str, Any]:
    """What random play sees, each [MOVES * STATES]. `stream` picks the noise, not the actions."""
    states, live, rows = batch.sample_on_host(key, game, STATES), np.ones(STATES, bool), []
    for move in np.arange(MOVES, dtype=np.int32):
        after, ended, seen = jax.device_get(_move(key, game, states, move, np.int32(stream)))
        rows.append(seen | {"state": states, "live": (live := live & ~ended)})
        states, live = after, live & seen["legal"].any(1)
    return batch.concatenate(rows)


@batch.brief
def _move(key: Array, game: Game, states: State, move: Array, stream: Array) -> Any:
    def one(state: State, seed: Seed) -> Any:
        legal = rules.legal(game, state)
        action = pick(legal.astype(float), seed.uniform(2))
        after = backup.simulate(game, state, action, seed.fork(stream))
        choice = isinstance(game.noise, Choice)
        chances = rules.chances(game, state, action) if choice else jnp.ones(1)
        rules.maximizer(game, state)
        seen = {"legal": legal, "action": action, "chances": chances, "reward": after.reward}
        seen["features"] = rules.features(game, state)
        return after.state, rules.terminal(game, state), seen

    return jax.vmap(one)(states, Seed.of(key).child(move * STATES + jnp.arange(STATES)))


def may_be_finite(key: Array, game: Game) -> bool:
    """Few outcomes, and states that are integers or that repeat."""
    if not exact_outcomes(game):
        return False
    leaves = jax.tree.leaves(batch.sample_on_host(key, game, 4096))
    floats = [x.reshape(4096, -1) for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
    return not floats or len(np.unique(np.concatenate(floats, 1), axis=0)) < 3000
