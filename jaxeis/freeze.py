"""Fix a game's code as it is at a public call, so that nothing compiled earlier stands in for it.

A frozen game carries its traced methods in its pytree structure. So `jit` compiles again exactly
when they compute something else, and a solution keeps the game that it solved.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from . import rules
from .core import Game, overrides
from .noise import Choice, Key
from .programs import Program, Reach, digest, without_addresses
from .struct import with_code

AnyGame = TypeVar("AnyGame", bound=Game)


@dataclasses.dataclass(frozen=True)
class Code:
    """A game's traced methods, each a function of the game's numbers and its own arguments.

    `portable` is a digest that is the same in every process.
    """

    digest: str
    portable: str
    precision: Any
    methods: dict[str, Callable[..., Any]] = dataclasses.field(compare=False, repr=False)

    def __reduce__(self) -> Any:  # a jaxpr cannot be pickled, so a copy calls the game itself
        return Code, (self.digest, self.portable, self.precision, {})


def freeze(game: AnyGame, rewards: Any = None) -> AnyGame:
    """A copy of the game that holds its present code, and that of `rewards(state, action)`."""
    rules.require_game(game)
    if "_code" in vars(game) or "_reads_only_its_fields" in vars(type(game)):
        return game
    leaves, structure = jax.tree.flatten(game)
    known = _known(structure, tuple(map(jax.typeof, leaves)), rewards, jnp.result_type(float))
    if "reach" not in known or not known["reach"].unchanged():
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves)]
        known["code"] = _trace(jax.tree.unflatten(structure, specs), rewards)
        known["reach"] = Reach([rewards, *_static_parts(structure)])
    return with_code(game, known["code"])


@functools.lru_cache(maxsize=256)
def _known(*_form: Any) -> dict[str, Any]:
    """The last trace of games of one form, and what it could read."""
    return {}


def _static_parts(structure: Any) -> list[Any]:
    own = structure.node_data() or ()
    return [*own, *(part for child in structure.children() for part in _static_parts(child))]


def _trace(game: Game, rewards: Any) -> Code:
    """From a game whose leaves are shapes."""
    methods: dict[str, Callable[..., Any]] = {}
    texts = [repr(game.mover_view)]

    def add(name: str, function: Callable[..., Any], *specs: Any) -> None:
        # A method that cannot be traced is left to raise its error where it is needed.
        with contextlib.suppress(Exception):
            program, constants = Program.of(function, game, *specs)
            methods[name] = functools.partial(program, constants)
            texts.extend([name, program.text, *map(digest, constants)])

    def method(name: str) -> Callable[..., Any]:
        return lambda game, *arguments: game._call(name, *arguments)

    add("settings", lambda game: (game.discount, game.value_bound, jnp.ones(game.num_actions)))
    for name in "sample_state", "initial_state":
        add(name, method(name), jax.eval_shape(rules.any_key))
    if "sample_state" in methods:
        state = jax.eval_shape(lambda game: methods["sample_state"](game, rules.any_key()), game)
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
        action = jax.ShapeDtypeStruct((), np.int32)
        add("step", method("step"), state, action, jax.eval_shape(lambda x: _any_noise(x), game))
        for name in "maximizer", "legal", "terminal", "features":
            if overrides(game, name):
                add(name, method(name), state)
        add("chances", method("chances"), state, action)
        if rewards is not None:
            add("rewards", lambda _, *pair: rewards(*pair), state, action)
    text = "\n".join(texts)
    return Code(digest(text), digest(without_addresses(text)), jnp.result_type(float), methods)


def _any_noise(game: Game) -> Any:
    """In the form that `step` takes."""
    if game.noise is None or isinstance(game.noise, Key):
        return game.noise and rules.any_key()
    return jnp.int32(0) if isinstance(game.noise, Choice) else jnp.zeros(game.noise.shape)
