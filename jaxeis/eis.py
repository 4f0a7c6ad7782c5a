"""Explore-Improve-Supervise (Shah, Somani, Xie and Xu, Algorithm 1)."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from . import batch, rules
from .audit import FULL, Effort, audit
from .core import Game, Solution, State
from .explore import UniformStates
from .freeze import freeze
from .functions import Policy, Value
from .loop import add_count, drive, read_count
from .regress import Examples, Grid
from .search import SparseSampling
from .seeds import Seed, split
from .struct import Struct, check_count, is_concrete

LEAST_AUDIT = 2**19  # draws, however short the run


class EISState(NamedTuple):
    """What one iteration hands to the next.

    Attributes:
        model: The regressor's fit.
        memory: The explorer's.
        examples: The recent labelled states, with `replay`; else None.
        spent: Transitions so far, as two digits of base 2**30.
        finite: Whether every target so far was finite.
    """

    model: Any
    memory: Any
    examples: Examples | None
    iteration: Array
    spent: Array
    finite: Array


class EIS(Struct):
    """Explore states, improve on the value and policy there by search, and fit the results.

    Attributes:
        search: Any search. The learned value is its leaves, and the learned policy its prior.
        regressor: `Grid`, `NearestNeighbors`, `Neural`, or your own `Regressor`.
        explorer: `UniformStates`, `CellCover`, a kind of self-play, or your own `Explorer`.
        replay: Fit the states of this many recent iterations. It steadies a network when
            searches are dear, but older targets slow the last digits.
        mesh: Splits each iteration's searches over this `jax.sharding.Mesh`.
    """

    search: Any = SparseSampling(depth=1, width=32)
    regressor: Any = Grid()
    explorer: Any = UniformStates()
    replay: int = 1
    mesh: Mesh | None = dataclasses.field(default=None, kw_only=True)

    def _validate(self) -> None:
        check_count(self, "replay")
        needs = {
            "search": ["__call__"],
            "regressor": ["init", "fit"],
            "explorer": ["init", "__call__"],
        }
        for name, methods in needs.items():
            part = getattr(self, name)
            if isinstance(part, type) or not all(hasattr(part, method) for method in methods):
                raise TypeError(f"EIS.{name} must be an instance with {methods}, not {part!r}.")

    def init(self, key: Array, game: Game) -> EISState:
        """The state before the first iteration: a value of 0 and a uniform policy."""
        return self._init(key, freeze(game))

    @jax.jit
    def _init(self, key: Array, game: Game) -> EISState:
        keys = split(key, 2)
        pilot = self.explorer.init(keys[0], game)

        def explore() -> State:
            return self.explorer(
                key, game, pilot.memory, lambda _: jnp.zeros(game.num_actions)
            ).states

        size = batch.size(jax.eval_shape(explore)) * self.replay
        states = batch.take(pilot.states, jnp.zeros(size, jnp.int32))
        zeros = jnp.zeros((size, 1))
        like = Examples(states, zeros, zeros, jnp.zeros((size, game.num_actions)))
        model = self.regressor.init(keys[1], game, pilot.states, like)
        count = add_count((0, 0), pilot.transitions)
        examples = like if self.replay > 1 else None
        state = EISState(model, pilot.memory, examples, jnp.int32(0), count, jnp.array(True))
        return batch.gather(state, self.mesh)

    def step(self, key: Array, game: Game, state: EISState) -> tuple[EISState, dict[str, Array]]:
        """One iteration. The diagnostics are `change`, the largest gap between a target and the
        old value; `fit`, the same for the new value; `transitions`; and the explorer's own."""
        return self._step(key, freeze(game), state)

    @jax.jit
    def _step(self, key: Array, game: Game, state: EISState) -> tuple[EISState, dict[str, Array]]:
        keys, value = split(key, 3), Value(game, state.model)
        explored = self.explorer(keys[0], game, state.memory, lambda x: state.model(game, x)[1])
        search = self.search.replace(mesh=self.mesh) if self.mesh else self.search
        plan = search(keys[1], game, value, explored.states, Policy(game, state.model))
        targets, policy = batch.gather((plan.value, plan.policy), self.mesh)
        live = ~jax.vmap(lambda x: rules.terminal(game, x))(explored.states)
        examples = Examples(explored.states, targets[:, None], live[:, None].astype(float), policy)
        if state.examples is not None:
            examples = jax.tree.map(self._remember(state.iteration), state.examples, examples)
        model = self.regressor.fit(keys[2], game, state.model, examples)
        count = add_count(state.spent, explored.transitions + plan.transitions)
        info = {
            "change": abs(targets - value(explored.states)).max(),
            "fit": abs(targets - Value(game, model)(explored.states)).max(),
            "transitions": read_count(count),
        }
        finite = state.finite & jnp.isfinite(targets).all()
        kept = None if state.examples is None else examples
        after = EISState(model, explored.memory, kept, state.iteration + 1, count, finite)
        return batch.gather((after, info | explored.info), self.mesh)

    def _remember(self, iteration: Array) -> Any:
        def write(old: Array, new: Array) -> Array:
            slots = jnp.arange(self.replay).repeat(len(new)).reshape(-1, *[1] * (new.ndim - 1))
            replaced = (slots == iteration % self.replay) | (iteration == 0)
            return jnp.where(replaced, jnp.concatenate([new] * self.replay), old)

        return write

    def solution(
        self, key: Array, game: Game, state: EISState, tolerance: float = 0.01
    ) -> Solution:
        """The value and policy in a state, audited with a tenth as many fresh transitions.

        `converged` also needs the policy to earn the value, which a search's `temperature` can
        prevent.
        """
        game, spent = freeze(game), read_count(state.spent)
        value, policy = Value(game, state.model), Policy(game, state.model)
        effort = Effort.of(game, 8 * LEAST_AUDIT)._replace(
            draws=(spent / 10).clip(LEAST_AUDIT, FULL)
        )
        found = audit(Seed.of(key), game, value, policy, effort)
        error = found.verdict.error + jnp.where(state.finite, 0, jnp.nan)
        converged = (error <= tolerance) & (found.verdict.shortfall <= tolerance)
        value = value.replace(covered=found.covered)
        return Solution(value, policy, error, converged, spent + found.transitions, {})

    def run(
        self,
        key: Array,
        game: Game,
        iterations: int,
        *,
        tolerance: float = 0.01,
        checkpoint: Any = None,
    ) -> Solution:
        """`iterations` steps from `init`. It works under `jit` and `vmap`.

        Args:
            tolerance: Decides only `converged`.
            checkpoint: A `Checkpoint` to save to and resume from.
        """
        keys, game = split(key, 3), freeze(game)
        run = drive(
            lambda key, state: self.step(key, game, state),
            keys[1],
            self.init(keys[0], game),
            iterations,
            checkpoint,
            (self.replace(mesh=None), game),
        )
        solution = self.solution(keys[2], game, run.state, tolerance)
        message, verdict = run.message, (solution.error, solution.converged)
        if is_concrete(verdict) and solution.error <= tolerance and not solution.converged:
            message += "; the value is within the tolerance, but the policy earns less"
        return solution.replace(history=run.history, message=message)
