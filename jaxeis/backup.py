"""The Bellman backup: successors, discounting, endings, masks and signs, for every solver.

The functions on action values take NumPy arrays too, so the exact solver can use float64.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from . import rules
from .batch import choose, fold
from .core import Game, State, overrides
from .noise import Choice
from .seeds import Seed, pick

WORST = 1e30  # stands for infinity, which would spoil products and gradients


class Successor(NamedTuple):
    """One branch of an expectation. The weights of an action's branches sum to 1."""

    state: State
    reward: Array
    ended: Array
    weight: Any


class Branches(NamedTuple):
    """How an expectation over successors is taken: `count` draws, or an exact sum."""

    count: Any
    exact: bool

    @staticmethod
    def of(game: Game, width: int) -> "Branches":
        """Exact wherever that costs no more than `width` draws."""
        outcomes = rules.num_outcomes(game)
        if outcomes is not None and outcomes <= width:
            return Branches(outcomes, True)
        return Branches(width, False)

    def draw(self, game: Game, seed: Seed, index: Array) -> Any:
        """Branch `index`'s randomness. It does not depend on the state, so nodes can share it."""
        return index if self.exact else game.noise.draw(seed, index, self.count)

    def follow(self, game: Game, state: State, action: Array, draw: Any) -> Successor:
        """Simulate one branch."""
        noise, weight = None if game.noise is None else draw, 1 / self.count
        if isinstance(game.noise, Choice):
            weights = rules.chances(game, state, action)
            valid = (weights >= 0).all() & (abs(weights.sum() - 1) < 1e-4)
            if self.exact:
                weight = weights[draw]
                # An outcome that cannot happen may give NaN, so it is never simulated.
                noise = jnp.where(weight > 0, draw, weights.argmax().astype(draw.dtype))
            else:
                noise = pick(weights, draw)
        after, reward = rules.step(game, state, action, noise)
        if isinstance(game.noise, Choice):
            reward = jnp.where(valid, reward, jnp.nan)
        return Successor(after, reward, rules.terminal(game, after), weight)


def simulate(game: Game, state: State, action: Array, seed: Seed) -> Successor:
    """One independent transition."""
    one = Branches.of(game, 1)
    return one.follow(game, state, action, one.draw(game, seed, jnp.int32(0)))


def select(condition: Array, chosen: Any, other: Any) -> Any:
    """`where` for pytrees; the condition's axes are the leading ones."""
    return choose(jnp, condition, chosen, other)


def live_state(game: Game, parent: State, child: Successor) -> State:
    """The state to evaluate next. The parent stands in for an ending, whose value may be NaN."""
    return select(child.ended, parent, child.state) if overrides(game, "terminal") else child.state


def safe_action(game: Game, state: State, action: Array) -> Array:
    """The action to simulate. A legal one stands in for an illegal one, which may give NaN."""
    if not overrides(game, "legal"):
        return action
    legal = rules.legal(game, state)
    return jnp.where(legal[action], action, legal.argmax().astype(action.dtype))


def _xp(array: Any) -> Any:
    return array.__array_namespace__() if not isinstance(array, Array) else jnp


def one_step(reward: Any, discount: Any, value: Any, ended: Any = None) -> Any:
    """The return of a transition to a state worth `value`."""
    return reward + discount * (value if ended is None else _xp(value).where(ended, 0, value))


def sign(maximizer: Any) -> Any:
    """1 for the maximizer and -1 for the minimizer: the factor from our view to the mover's."""
    return 2 * maximizer.astype("int8") - 1


def preference(q: Any, legal: Any, maximizer: Any) -> Any:
    """Q [A, ...] as the mover sees it, with illegal actions last. `maximizer` is [...]."""
    return _xp(q).where(legal, q * sign(maximizer)[None], -WORST)


@jax.custom_jvp
def _largest(scores: Array) -> Array:
    return fold(jnp.maximum, scores)


@_largest.defjvp
def _follow_the_largest(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX's own rule divides by the entries that equal the maximum. That is 0 / 0 when XLA
    computes them twice and rounds differently."""
    (scores,), (tangent,) = primals, tangents
    chosen = jax.nn.one_hot(scores.argmax(0), len(scores), dtype=bool, axis=0)
    return _largest(scores), jnp.where(chosen, tangent, 0).sum(0)


def best_value(q: Any, legal: Any, maximizer: Any) -> Any:
    """The max or min [...] of Q [A, ...] over the legal actions; NaN if there are none."""
    scores = preference(q, legal, maximizer)
    best = _largest(scores) if isinstance(scores, Array) else scores.max(0)
    return _xp(q).where(best <= -WORST, float("nan"), best * sign(maximizer))


def best_action(q: Any, legal: Any, maximizer: Any) -> Any:
    """The first action [...] that attains `best_value`."""
    return preference(q, legal, maximizer).argmax(0)


def boltzmann(scores: Array, legal: Array, temperature: Any) -> Array:
    """softmax(scores / temperature) over the legal actions [A]; greedy at temperature 0."""
    scores = jnp.where(legal, scores, -WORST)
    gap = jnp.where(legal, scores - jax.lax.stop_gradient(scores.max()), 0)
    soft = jax.nn.softmax(
        jnp.where(legal, gap / jnp.where(temperature > 0, temperature, 1), -WORST)
    )
    greedy = (jnp.arange(len(scores)) == scores.argmax()).astype(soft.dtype)
    return jnp.where((temperature > 0) | jnp.isnan(soft), soft, greedy)


def action_values(game: Game, value: Any, state: State, seed: Seed, width: int) -> Array:
    """Q [A] at one state, one step ahead of `value`. The actions share their draws."""
    branches = Branches.of(game, width)
    draws = jax.vmap(lambda index: branches.draw(game, seed, index))(
        jnp.arange(branches.count, dtype=jnp.int32)
    )
    return weighted_returns(game, value, state, branches, draws)[0]


def weighted_returns(
    game: Game, value: Any, state: State, branches: Any, draws: Any
) -> tuple[Array, Array]:
    """For each action [A], the weighted sum of the returns of these draws, and of their weights."""

    def branch(action: Array, draw: Any) -> tuple[Array, Array]:
        after = branches.follow(game, state, safe_action(game, state, action), draw)
        worth = value(live_state(game, state, after))
        return after.weight * one_step(
            after.reward, game.discount, worth, after.ended
        ), after.weight

    actions = jnp.arange(game.num_actions, dtype=jnp.int32)
    returns, weights = jax.vmap(jax.vmap(branch, (None, 0)), (0, None))(actions, draws)
    return returns.sum(1), weights.sum(1)
