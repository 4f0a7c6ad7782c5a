"""A user's game, called with its outputs checked and brought to fixed shapes and dtypes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .core import Game, State, overrides
from .noise import Choice
from .programs import is_key
from .seeds import many_keys


def describe(tree: Any) -> str:
    """Dtypes and shapes, for messages."""
    return str(jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree))


def show_state(states: State, index: int) -> str:
    """One of states [N], for messages."""
    return str(jax.tree.map(lambda x: x[index].tolist(), states))


def _refuse(game: Game, method: str, got: Any, fix: str) -> TypeError:
    return TypeError(f"{type(game).__name__}.{method} returned {describe(got)}; {fix}.")


def require_game(game: Any) -> None:
    if not isinstance(game, Game):
        hint = f"{game.__name__}()" if isinstance(game, type) else "an instance of a Game subclass"
        raise TypeError(f"Expected a game, not {game!r}; pass {hint}.")


def chances(game: Game, state: State, action: Array) -> Array:
    """The probabilities [K] of the outcomes of `Choice` noise."""
    return game._call("chances", state, action)


def any_key() -> Array:
    """A key of the kind that games get."""
    return jax.random.key(0, impl="threefry2x32")


def _mask(game: Game, method: str, state: State, shape: tuple[int, ...]) -> Array:
    mask = jnp.asarray(game._call(method, state))
    if mask.shape != shape or mask.dtype != bool:
        raise _refuse(game, method, mask, f"return bool{list(shape)}")
    return mask


def maximizer(game: Game, state: State) -> Array:
    return _mask(game, "maximizer", state, ())


def terminal(game: Game, state: State) -> Array:
    return _mask(game, "terminal", state, ())


def legal(game: Game, state: State) -> Array:
    return _mask(game, "legal", state, (game.num_actions,))


def features(game: Game, state: State) -> Array:
    """[D] floats."""
    return jnp.ravel(jnp.asarray(game._call("features", state))).astype(float)


def sides(game: Game) -> int:
    """How many players a regressor must keep apart."""
    return 2 if overrides(game, "maximizer") and not game.mover_view else 1


def step(game: Game, state: State, action: Array, noise: Any) -> tuple[State, Array]:
    """The next state, with the dtypes of `state`, and a float reward."""
    result = game._call("step", state, action, noise)
    if not isinstance(result, tuple) or len(result) != 2:
        raise _refuse(game, "step", result, "return (next state, reward)")
    after, reward = result
    if not _fits(after, state):
        swapped = _fits(reward, state) and _fits(after, 0.0) and not _fits(reward, 0.0)
        fix = "swap them, to (next state, reward)" if swapped else "keep the state's form"
        if _fits(after, jax.tree.map(lambda x: jnp.zeros(x.shape), state)):
            fix = "cast the result, or make sample_state return floats (0.0, not 0)"
        raise _refuse(game, "step", result, f"the state was {describe(state)}, so {fix}")
    if not _fits(reward, 0.0):
        raise _refuse(game, "step", result, "the reward must be one number")
    after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state)
    return after, jnp.asarray(reward, float)


def _fits(new: Any, old: Any) -> bool:
    """The same structure and shapes, and no cast from float to int or from int to bool."""

    def kind(x: Any) -> int:
        dtype = jnp.result_type(x)
        return 2 if jnp.issubdtype(dtype, jnp.inexact) else int(dtype != jnp.bool_)

    form: Any = jax.tree.structure(new)
    return form == jax.tree.structure(old) and all(
        jnp.shape(a) == jnp.shape(b) and kind(a) <= kind(b)
        for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    )


def _strong(state: State) -> State:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)


@functools.partial(jax.jit, static_argnames=("count", "initial"))
def sample(key: Array, game: Game, count: int, initial: bool = False) -> State:
    """States [count] from `sample_state`, or from `initial_state`."""
    return from_keys(game, many_keys(key, count), initial)


def from_keys(game: Game, keys: Array, initial: bool = False) -> State:
    """A state for each of keys [N]."""
    draw = functools.partial(game._call, "initial_state" if initial else "sample_state")
    states = _strong(jax.vmap(draw)(keys))
    if not initial:
        return states
    spec, one = state_spec(game), jax.tree.map(lambda x: x[0], states)
    if not _fits(one, spec):
        raise _refuse(game, "initial_state", one, f"match sample_state's {describe(spec)}")
    return jax.tree.map(lambda x, like: x.astype(like.dtype), states, spec)


@jax.jit
def _one_state(game: Game) -> State:
    return _strong(game._call("sample_state", any_key()))


def state_spec(game: Game) -> State:
    """The shapes and dtypes of one state."""
    require_game(game)
    leaves, structure = jax.tree.flatten(game)
    return _spec(structure, tuple(map(jax.typeof, leaves)), jnp.result_type(float))


@functools.lru_cache(maxsize=256)
def _spec(structure: Any, types: tuple[Any, ...], _precision: Any) -> State:
    leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    shapes = _one_state.eval_shape(jax.tree.unflatten(structure, leaves))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)


def holds_key(game: Game) -> bool:
    """Whether a state holds a typed PRNG key, which NumPy cannot."""
    return any(map(is_key, jax.tree.leaves(state_spec(game))))


def blank_state(game: Game, *batch: int) -> State:
    """Zeros in the form of states [batch], to trace with or to overwrite."""
    return jax.tree.map(lambda x: jnp.zeros((*batch, *x.shape), x.dtype), state_spec(game))


def unflatten(game: Game, flat: Any) -> State:
    """The states [...] whose default features are `flat` [..., D]. NumPy stays NumPy."""
    specs, structure = jax.tree.flatten(state_spec(game))
    leaves, start = [], 0
    for spec in specs:
        part = flat[..., start : (start := start + spec.size)].reshape(flat.shape[:-1] + spec.shape)
        leaves.append((part if spec.dtype.kind == "f" else part.round()).astype(spec.dtype))
    return jax.tree.unflatten(structure, leaves)


def state_size(game: Game) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(state_spec(game)))


def num_features(game: Game) -> int:
    return jax.eval_shape(features, game, state_spec(game)).size


def num_outcomes(game: Game) -> int | None:
    """How many values the noise can take; None if there is no end to them."""
    if isinstance(game.noise, Choice):
        return jax.eval_shape(chances, game, state_spec(game), np.int32(0)).size
    return 1 if game.noise is None else None


def varies(function: Any, argument: Any) -> bool:
    """Whether the result can depend on the argument, judged from the traced program."""
    pair = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), argument)
    try:
        jax.eval_shape(jax.vmap(function, out_axes=None), pair)
    except ValueError:
        jax.eval_shape(function, argument)  # lets the function's own errors through
        return True
    return False
