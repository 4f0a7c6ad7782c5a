"""Functions of one state, held as pytrees so that new weights never recompile."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import rules
from .backup import action_values, best_action, boltzmann
from .batch import as_states, map_states
from .core import Game, State
from .seeds import Seed
from .struct import Struct

NEVER = -1e4  # the logit of an action that a policy does not take


class Fitted(Struct):
    """A learned or solved function of a game's states.

    `model(game, state)` gives values [K] and logits [A] for one state.
    """

    game: Game
    model: Any

    def one(self, state: State) -> Array:
        raise NotImplementedError

    def __call__(self, states: State) -> Array:
        return _apply(self, *as_states(self.game, states))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {type(self.game).__name__}>"


@functools.partial(jax.jit, static_argnums=2)
def _apply(function: Fitted, states: State, batch: tuple[int, ...]) -> Array:
    return map_states(function.one, states, batch)


class Value(Fitted):
    """Maps states [...] to values [...]."""

    __repr__ = Fitted.__repr__

    def one(self, state: State) -> Array:
        return jnp.where(rules.terminal(self.game, state), 0, self.model(self.game, state)[0][0])


class Policy(Fitted):
    """Maps states [...] to action probabilities [..., A]."""

    __repr__ = Fitted.__repr__

    def one(self, state: State) -> Array:
        legal = rules.legal(self.game, state)
        stuck = ~legal.any() & ~rules.terminal(self.game, state)
        return jnp.where(stuck, jnp.nan, boltzmann(self.model(self.game, state)[1], legal, 1.0))


def policy_chances(game: Game, policy: Any, state: State) -> Array:
    """Weights [A] on the legal actions, from a function of one state; None plays at random."""
    legal = rules.legal(game, state)
    if policy is None:
        return legal.astype(float)
    chances = jnp.asarray(policy.one(state) if isinstance(policy, Policy) else policy(state))
    if chances.shape == () and jnp.issubdtype(chances.dtype, jnp.integer):
        chances = jnp.arange(game.num_actions) == chances
    if chances.shape != legal.shape:
        raise TypeError(
            f"The policy returned {rules.describe(chances)}; return an action, or "
            f"{game.num_actions} probabilities."
        )
    return jnp.where(legal, chances.astype(float), 0)


class Lookahead(Struct):
    """A model whose policy is greedy one step ahead of another model's values."""

    model: Any
    width: int

    def __call__(self, game: Game, state: State) -> tuple[Array, Array]:
        seed = Seed(jnp.uint32(0), jnp.uint32(0))  # fixed, so that the policy is a function
        q = action_values(game, lambda x: self.model(game, x)[0][0], state, seed, self.width)
        return self.model(game, state)[0], greedy_logits(game, state, q)


def greedy_logits(game: Game, state: State, q: Array) -> Array:
    """Logits [A] that put all the weight on the best legal action of Q [A]."""
    legal = rules.legal(game, state)
    best = best_action(q, legal, rules.maximizer(game, state))
    broken = (jnp.isnan(q) & legal).any() & ~rules.terminal(game, state)
    return jnp.where(broken, jnp.nan, jnp.where(jnp.arange(len(q)) == best, 0.0, NEVER))


class Guide(Struct):
    """A search's `value` and `prior`: maps one state to a value [] and logits [A]."""

    value: Any
    prior: Any
    num_actions: int

    def __call__(self, state: State) -> tuple[Array, Array]:
        value: Any = 0.0
        logits = jnp.zeros(self.num_actions)
        if self.value is not None:
            value = self.value.one(state) if isinstance(self.value, Value) else self.value(state)
        if isinstance(value, tuple):
            value, logits = value
        if isinstance(self.prior, Policy):
            logits = self.prior.model(self.prior.game, state)[1]
        elif self.prior is not None:
            logits = self.prior(state)
        if jnp.size(value) != 1:
            raise TypeError(f"value returned {rules.describe(value)}; return one number.")
        if jnp.shape(logits) != (self.num_actions,):
            raise TypeError(
                f"prior returned {rules.describe(logits)}; return {self.num_actions} logits."
            )
        return jnp.asarray(value, float).reshape(()), jnp.asarray(logits, float)


class Both(Struct):
    """The value and the logits of a fitted model, from one evaluation."""

    game: Game
    model: Any

    def __call__(self, state: State) -> tuple[Array, Array]:
        values, logits = self.model(self.game, state)
        return values[0], logits


def guide(game: Game, value: Any, prior: Any) -> Callable[[State], tuple[Array, Array]]:
    """One pytree for a search's `value` and `prior`, whatever kind of function each is."""
    for name, function in ("value", value), ("prior", prior):
        if function is not None and not callable(function):
            raise TypeError(
                f"{name} must be a function of one state or None, not {type(function).__name__}. "
                "Searches are called as search(key, game, value, states)."
            )
    if isinstance(value, Value) and isinstance(prior, Policy) and _same(value.model, prior.model):
        value, prior = Both(value.game, value.model), None
    if _is_pytree(value) and _is_pytree(prior):
        return Guide(value, prior, game.num_actions)
    joint = Guide._unflatten(
        (("value", "prior"), (("num_actions", game.num_actions),)), (value, prior)
    )
    return _capture(joint, rules.state_spec(game), (value, prior))


def as_pytree(function: Any, game: Game) -> Any:
    """A function of one state as a pytree."""
    if _is_pytree(function):
        return function
    return _capture(function, rules.state_spec(game), (function,))


def _same(first: Any, second: Any) -> bool:
    form: Any = jax.tree.structure(first)
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return form == jax.tree.structure(second) and all(a is b for a, b in pairs)


def _is_pytree(function: Any) -> bool:
    return function is None or isinstance(function, Struct)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function. The same functions, traced to the same text, compile once."""

    identity: tuple[Any, ...]
    text: str
    jaxpr: Any = dataclasses.field(compare=False)
    structure: Any = dataclasses.field(compare=False)


class _Captured(Struct):
    program: _Program
    constants: tuple[Array, ...]

    def __call__(self, state: State) -> Any:
        results = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(state))
        return jax.tree.unflatten(self.program.structure, results)


def _capture(function: Any, spec: State, sources: tuple[Any, ...]) -> _Captured:
    """Trace a plain function afresh and lift out the arrays that it closes over.

    Caching by the function alone, as `jit` does, would go on using weights that it has rebound.
    """
    closed, shapes = jax.make_jaxpr(lambda state: function(state), return_shape=True)(spec)
    identity = tuple(map(_identity, sources))
    program = _Program(identity, str(closed.jaxpr), closed.jaxpr, jax.tree.structure(shapes))
    return _Captured(program, tuple(jnp.asarray(x) for x in closed.consts))


def _identity(function: Any) -> Any:
    """What makes two functions the same code. Pytrees, such as `Partial`, drop their arrays."""
    leaves, structure = jax.tree.flatten(function)
    return structure, tuple(leaf for leaf in leaves if callable(leaf) and leaf.__hash__)
