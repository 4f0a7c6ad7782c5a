"""Functions of one state, held as pytrees so that new weights never recompile."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import rules
from .backup import best_action, best_value, boltzmann, weighted_returns
from .batch import as_states, map_states
from .core import Game, State
from .programs import Program
from .quadrature import Quadrature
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

    def answer(self, state: State) -> Array:
        """What a user gets for one state."""
        return self.one(state)

    def __call__(self, states: State) -> Array:
        return _apply(self, *as_states(self.game, states))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {type(self.game).__name__}>"


@functools.partial(jax.jit, static_argnums=2)
def _apply(function: Fitted, states: State, batch: tuple[int, ...]) -> Array:
    return map_states(function.answer, states, batch)


class Value(Fitted):
    """Maps states [...] to values [...].

    `covered` [2, D] bounds the features of the states that were audited. Outside it a user gets
    NaN, while a search's leaves get the model's extrapolation.
    """

    covered: Any = None

    __repr__ = Fitted.__repr__

    def one(self, state: State) -> Array:
        return jnp.where(rules.terminal(self.game, state), 0, self.model(self.game, state)[0][0])

    def answer(self, state: State) -> Array:
        if self.covered is None:
            return self.one(state)
        x, bound = rules.features(self.game, state), self.game.value_bound
        known = ((self.covered[0] <= x) & (x <= self.covered[1])).all()
        known |= rules.terminal(self.game, state)
        return jnp.where(known, jnp.clip(self.one(state), -bound, bound), math.nan)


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
        # The draws are fixed, so that the policy is a function; and centred, to favour no tail.
        rule, seed = Quadrature.of(game, self.width), Seed(jnp.uint32(1), jnp.uint32(2))
        indices = jnp.arange(rule.count, dtype=jnp.int32)
        draws = jax.vmap(lambda index: rule.draw(game, seed, index, 0.5))(indices)
        q = jnp.divide(
            *weighted_returns(game, lambda x: self.model(game, x)[0][0], state, rule, draws)
        )
        return self.model(game, state)[0], greedy_logits(game, state, q)


def looks_ahead(policy: Any) -> bool:
    return isinstance(policy, Policy) and isinstance(policy.model, Lookahead)


class FromQ(Struct):
    """The value and the policy of a fitted Q: greedy, or those of a fixed `policy`."""

    q: Any
    policy: Any = None

    def __call__(self, game: Game, state: State) -> tuple[Array, Array]:
        q, legal = self.q(game, state)[0], rules.legal(game, state)
        if self.policy is None:
            value = best_value(q, legal, rules.maximizer(game, state))
            return value[None], greedy_logits(game, state, q)
        chances = policy_chances(game, self.policy, state)
        chances /= chances.sum()
        return jnp.where(legal, chances * q, 0).sum()[None], jnp.log(chances + 1e-30)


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


class _Captured(Struct):
    program: Program
    constants: tuple[Array, ...]

    def __call__(self, state: State) -> Any:
        return self.program(self.constants, state)


def _capture(function: Any, spec: State, sources: tuple[Any, ...]) -> _Captured:
    """Trace a plain function afresh and lift out the arrays that it closes over."""
    program, constants = Program.of(function, spec, source=tuple(map(_identity, sources)))
    return _Captured(program, tuple(x if isinstance(x, Array) else jnp.array(x) for x in constants))


def _identity(function: Any) -> Any:
    """What makes two functions the same code. Pytrees, such as `Partial`, drop their arrays."""
    leaves, structure = jax.tree.flatten(function)
    return structure, tuple(leaf for leaf in leaves if callable(leaf) and leaf.__hash__)
