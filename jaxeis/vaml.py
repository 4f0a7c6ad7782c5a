"""Iterative value-aware model learning (Farahmand 2018, Algorithm 1)."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from . import backup, batch, rules
from .core import Game, Solution, State, flatten, overrides
from .data import Transitions, cleaned
from .eis import EIS
from .explore import UniformStates, only_live
from .freeze import freeze
from .functions import FromQ, Policy, Value, as_pytree
from .gaussian import NeuralGaussian
from .loop import add_count, drive, read_count
from .losses import Loss, itervaml_loss, likelihood_loss, uncorrected_loss, vagram_loss, vaml_loss
from .models import DiscreteGame, TabularModel
from .neighbors import NearestNeighbors
from .neural import Neural
from .refit import at_next_states, refit
from .regress import Examples, Grid
from .seeds import Seed, pick, split
from .struct import Static, Struct, check_count, check_range
from .support import Supported, coverage, fit_behaviour

__all__ = [
    "IterVAML",
    "Loss",
    "itervaml_loss",
    "likelihood_loss",
    "uncorrected_loss",
    "vagram_loss",
    "vaml_loss",
]


class VAMLState(NamedTuple):
    """What one iteration hands to the next.

    Attributes:
        model: The fitted model, a `Game`; None without one.
        fit: The fitted Q, or the planner's state.
        data: [batches, N]; one batch if offline.
        explored: The explorer's memory, in a tuple; None if offline.
        spent: Real transitions so far, as two digits of base 2**30.
        behaviour: The fitted logging policy; None unless actions are kept to the log's.
    """

    model: Any
    fit: Any
    data: Transitions
    explored: Any
    iteration: Array
    spent: Array
    behaviour: Any


class IterVAML(Struct):
    """Fit a model to predict the current value, back the value up through it, and repeat.

    Attributes:
        model: `TabularModel`, `LowRankModel`, `LinearGaussian` or `NeuralGaussian`. None gives
            model-free fitted Q-iteration.
        regressor: For Q. Default: a table for a discrete model, else `Neural`.
        loss: A `Loss`, or the name of one of its terms.
        dyna: The share of the real transition in the Q target of the action that was taken.
        rewards: The reward function `(state, action)`, if it is known.
        policy: Evaluate this policy instead of optimising: a `Solution`, or a function from one
            state to an action or to probabilities.
        planner: An `EIS` that plans in the model, in place of fitting Q.
        explorer: Without data, the states at which each iteration calls the simulator once.
        epsilon: The chance of a random action in those calls.
        memory: Iterations whose transitions are kept.
        holdout: The share of the data that is kept for the history's errors.
        support: With data, an action that is logged less than this many times as often as a
            state's commonest one is treated as illegal there. 0 allows every action.
        mesh: Splits the backups over this `jax.sharding.Mesh`.
    """

    model: Any = NeuralGaussian()
    regressor: Any = None
    loss: Any = "itervaml"
    dyna: float = 0.0
    rewards: Any = None
    policy: Any = None
    planner: EIS | None = None
    explorer: Any = UniformStates(512)
    epsilon: float = 0.3
    memory: int = 16
    holdout: Any = 0.1
    support: float = dataclasses.field(default=0.003, kw_only=True)
    mesh: Mesh | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.loss, str):
            names = [field.name for field in dataclasses.fields(Loss)]
            if self.loss not in names:
                raise ValueError(f"loss must be a Loss, or one of {names}; not {self.loss!r}.")
            vars(self)["loss"] = Loss(**{self.loss: 1.0})
        if isinstance(self.policy, Solution):
            vars(self)["policy"] = self.policy.policy
        vars(self)["holdout"] = Static(self.holdout)  # it sets sizes

    def _validate(self) -> None:
        check_count(self, "memory")
        check_range(self, "dyna", "epsilon", "support", high=1)
        check_range(self, "holdout", high=0.5)
        loss, discrete = self.loss, isinstance(self.model, TabularModel)
        regressor = self.planner.regressor if self.planner else self.regressor
        stepped = isinstance(regressor, NearestNeighbors) or not getattr(
            regressor, "interpolate", True
        )
        by_value = loss.itervaml or loss.uncorrected or loss.vagram
        samples = getattr(self.model, "samples", 2)
        for wrong, reason in (
            (discrete and loss.vagram, "VaGraM needs real-valued states; use another loss"),
            (
                self.model and not discrete and stepped and by_value,
                "a piecewise-constant value gives the model no gradient; use Neural or Grid()",
            ),
            (
                loss.uncorrected and samples is None,
                "the uncorrected loss needs the model's samples=",
            ),
            ((loss.itervaml or loss.vaml) and samples == 1, "an unbiased loss needs samples >= 2"),
            (self.planner and not self.model, "a planner needs a model"),
            (
                self.planner and (self.policy or self.regressor),
                "a planner optimises with its own regressor",
            ),
        ):
            if wrong:
                raise ValueError(f"IterVAML: {reason}.")

    def _table(self, game: Game, model: Any) -> Grid | None:
        """A cell for each state, if the states are indices and regressors see them as such."""
        if overrides(game, "features"):
            return None
        known = isinstance(model, DiscreteGame)
        size = len(model.rewards) if known else getattr(game, "num_states", None)
        return Grid(size, (-0.5, size - 0.5), interpolate=False) if size else None

    def _regressor(self, game: Game, model: Any) -> Any:
        return self.regressor or self._table(game, model) or Neural(steps=100)

    def _supported(self, game: Game, behaviour: Any) -> Game:
        return game if behaviour is None else Supported(game, behaviour, self.support)

    def _learned(self, fit: Any) -> Any:
        """The model of the value and the policy."""
        return fit.model if self.planner else FromQ(fit, self.policy)

    def _closed(self, game: Game) -> "IterVAML":
        return self.replace(policy=as_pytree(self.policy, game))

    def init(self, key: Array, game: Game, data: Transitions | None = None) -> VAMLState:
        """The state before the first iteration. With `data`, the simulator is never called."""
        game = freeze(game, self.rewards)
        loop, data = self._closed(game), None if data is None else cleaned(game, data)
        if isinstance(self.model, TabularModel):
            loop = loop.replace(model=self.model.replace(states=self.model.size(game, data)))
        return loop._init(key, game, data)

    @jax.jit
    def _init(self, key: Array, game: Game, data: Transitions | None) -> VAMLState:
        keys, explored, batches = split(key, 5), None, 1
        if data is None:
            pilot = self.explorer.init(keys[0], game)
            data, explored, calls = self._collect(keys[1], game, pilot.memory, None)
            calls, batches = calls + pilot.transitions, self.memory
        else:
            calls = len(data.action)
            data = batch.take(data, jax.random.permutation(keys[0], calls))
            data = _finite(data)
        data = jax.tree.map(lambda x: jnp.broadcast_to(x, (batches, *x.shape)), data)
        training = self._split(batch.take(data, slice(1)))[0]
        model = self.model and self.model.init(keys[2], game, training, self.rewards)
        behaviour = None
        if explored is None and self.policy is None and game.num_actions > 1:
            behaviour = fit_behaviour(keys[4], game, training, self._table(game, model))
            model = model and model.replace(source=self._supported(game, behaviour))
        if self.planner:
            fit = self.planner.init(keys[3], model)
        else:
            states = self._split(data)[0].state
            zeros = jnp.zeros((batch.size(states), game.num_actions))
            like = Examples(states, zeros, zeros)
            fit = self._regressor(game, model).init(keys[3], game, states, like)
        spent = add_count((0, 0), calls)
        state = VAMLState(model, fit, data, explored, jnp.int32(0), spent, behaviour)
        return batch.gather(state, self.mesh)

    def _collect(self, key: Array, game: Game, memory: Any, learned: Any) -> tuple[Any, ...]:
        """Fresh transitions, the explorer's memory in a tuple, and the simulator calls."""

        def logits(state: State) -> Array:
            return learned(game, state)[1] if learned else jnp.zeros(game.num_actions)

        def one(state: State, seed: Seed) -> Transitions:
            legal = rules.legal(game, state)
            chances = backup.boltzmann(logits(state), legal, 1.0)
            chances += self.epsilon * (legal / legal.sum() - chances)
            action = pick(chances, seed.uniform())
            after = backup.simulate(game, state, action, seed.child(0))
            return Transitions(state, action, after.reward, after.state, after.ended)

        keys = split(key, 2)
        explored = self.explorer(keys[0], game, memory, logits)
        count = batch.size(explored.states)
        seeds = Seed.of(keys[1]).child(jnp.arange(count))
        data = _finite(jax.vmap(one)(only_live(game, explored.states), seeds))
        return data, (explored.memory,), explored.transitions + count

    def _split(self, data: Transitions) -> tuple[Transitions, Transitions]:
        """Training and held-out transitions; the same ones if none are held out."""
        held = int(data.action.shape[1] * self.holdout)
        parts = slice(held, None), slice(held or None)
        training, testing = (batch.take(data, (slice(None), part)) for part in parts)
        return batch.reshape(training, 2, (training.action.size,)), batch.reshape(
            testing, 2, (testing.action.size,)
        )

    def step(self, key: Array, game: Game, state: VAMLState) -> tuple[VAMLState, dict[str, Array]]:
        """One iteration. The diagnostics are root mean squares on held-out data.

        `model_error` is that of V(x') - E V(y): Theorem 2's ‖e_k‖, plus the game's own noise.
        `regression_error` is its ‖ε_k‖, and `change` the move in the value. With data, `coverage`
        is the share of the legal actions that the log supports.
        """
        game = freeze(game, self.rewards)
        return self._closed(game)._step(key, game, state)

    @jax.jit
    def _step(self, key: Array, game: Game, state: VAMLState) -> tuple[VAMLState, dict[str, Array]]:
        keys, learned = split(key, 6), self._learned(state.fit)
        model, data = state.model, state.data
        if state.explored is not None:
            fresh, explored, calls = self._collect(keys[0], game, state.explored[0], learned)
            slot = (state.iteration + 1) % self.memory
            data = jax.tree.map(lambda old, new: old.at[slot].set(new), data, fresh)
            state = state._replace(
                data=data, explored=explored, spent=add_count(state.spent, calls)
            )
            data = batch.take(data, jnp.arange(self.memory) % (state.iteration + 2))
        training, testing = self._split(data)
        regressor, game = self._regressor(game, model), self._supported(game, state.behaviour)
        current = Value(model or game, learned)
        info = {}
        if isinstance(game, Supported):
            info["coverage"] = coverage(game, batch.take(training.state, slice(4096)))
        value = current.one
        if model is not None:
            if state.explored is not None:
                model = self.model.observe(keys[1], model, training)
            model = refit(keys[2], model, value, training, self.loss, self.model)
            seeds = Seed.of(keys[3]).child(jnp.arange(len(testing.action)))
            expected = model.draw(seeds, value, testing, self.model.samples and 16).values
            gaps = at_next_states(value, testing) - expected.reshape(len(expected), -1).mean(1)
            info["model_error"] = _rms(gaps, model.counted(testing))
        if self.planner:
            planner = self.planner.replace(mesh=self.mesh) if self.mesh else self.planner
            fit, planned = planner.step(keys[4], model, state.fit)
            info["regression_error"] = planned["fit"]
        else:
            targets = functools.partial(self._targets, keys[4], game, model, current, data.reward)
            fit = regressor.fit(keys[5], game, state.fit, targets(training))
            held = targets(testing)
            fitted = batch.map_states(lambda x: fit(game, x)[0], held.states, testing.action.shape)
            info["regression_error"] = _rms(fitted - held.values, held.weights > 0)
        before, after = (Value(game, x)(testing.state) for x in (learned, self._learned(fit)))
        info |= {"change": _rms(after - before, True), "transitions": read_count(state.spent)}
        state = state._replace(model=model, fit=fit, iteration=state.iteration + 1)
        return batch.gather((state, info), self.mesh)

    def _targets(
        self, key: Array, game: Game, model: Any, value: Any, rewards: Array, data: Transitions
    ) -> Examples:
        """Equation 12 for every legal action, mixed with the real transition, clipped to Vmax."""
        taken = data.action[:, None] == jnp.arange(game.num_actions)[None]
        real = backup.one_step(data.reward, game.discount, at_next_states(value.one, data))[:, None]
        q, weights = jnp.where(taken, real, 0), taken.astype(float)
        if model is not None:
            q = model.q(Seed.of(key).child(jnp.arange(len(real))), value, data.state, self.mesh)
            q += jnp.where(taken, self.dyna * (real - q), 0)
            legal = jax.vmap(lambda state: rules.legal(game, state))(data.state)
            weights = jnp.where(taken, 1, legal * (1 - self.dyna))
        largest = jnp.where(
            game.discount < 1, abs(rewards).max() / jnp.maximum(1 - game.discount, 1e-9), jnp.inf
        )
        largest = jnp.minimum(jnp.inf if self.rewards else largest, game.value_bound)
        return Examples(data.state, jnp.clip(q, -largest, largest), weights)

    def solution(self, game: Game, state: VAMLState) -> Solution:
        """The value, policy and model in a state.

        Data cannot vouch for a sup-norm error, so it is infinite, or NaN after a numerical fault.
        With a simulator, `estimate_error` gives one.
        """
        game = freeze(game, self.rewards)
        learned = self._closed(game)._learned(state.fit)
        game = self._supported(game, state.behaviour)
        value, policy = Value(game, learned), Policy(game, learned)
        error: Any = jnp.where(jnp.isfinite(value(state.data.state)).all(), jnp.inf, jnp.nan)
        return Solution(value, policy, error, False, read_count(state.spent), {}, "", state.model)

    def run(
        self,
        key: Array,
        game: Game,
        iterations: int,
        data: Transitions | None = None,
        *,
        checkpoint: Any = None,
    ) -> Solution:
        """`iterations` steps from `init`; the first gives Q = r. It works under `jit` and `vmap`.

        The solution's `model` is the fitted model, and its `transitions` counts the real ones.
        """
        game = freeze(game, self.rewards)
        keys, loop = split(key, 2), self._closed(game)
        start = loop.init(keys[0], game, data)
        identity = loop.replace(mesh=None), game, start.data
        run = drive(
            lambda key, x: loop._step(key, game, x),
            keys[1],
            start,
            iterations,
            checkpoint,
            identity,
        )
        return loop.solution(game, run.state).replace(history=run.history, message=run.message)


def _finite(data: Transitions) -> Transitions:
    """Whatever was logged after an ending may be NaN; the state before it stands in."""
    broken = ~jnp.isfinite(jax.vmap(flatten)(data.next_state)).all(1) & data.ended
    return data._replace(next_state=backup.select(broken, data.state, data.next_state))


def _rms(gaps: Array, where: Any) -> Array:
    return jnp.sqrt(jnp.mean(gaps**2, where=jnp.broadcast_to(where, gaps.shape)))
