"""The types that users meet: `Game`, `Plan` and `Solution`."""

import dataclasses
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .noise import Choice, Key, Noise
from .struct import Struct, check_count, check_range

State = Any  # any pytree of arrays

# Why a solver stopped.
REACHED, INTERRUPTED = "reached the tolerance", "interrupted"
OUT_OF_BUDGET = "going on would pass the budget"


class Game(Struct):
    """A simulator for one state of an MDP or a turn-based zero-sum game.

    Subclass it, set `num_actions`, and write `step` and `sample_state`. Annotated attributes
    become fields: floats and arrays are traced, and ints are static. Every reward and value is
    the maximizer's.

    Attributes:
        discount: In [0, 1]. The default, 1, is for games that end.
        num_actions: Actions are 0 to `num_actions` - 1.
        noise: What `step` gets: `Key()`, `Normal()`, `Uniform()`, `Choice(...)`, or None.
        mover_view: True if `features` shows the state from the mover's side, so that one
            regressor can serve both players.
        value_bound: No return exceeds this in size. Tree searches use it to prove a win.
    """

    # Typed by comments, since an annotation would make each a field of every game.
    discount = 1.0  # type: Any
    num_actions = None  # type: Any
    noise = Key()  # type: Any
    mover_view = False  # type: Any
    value_bound = math.inf  # type: Any

    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls)
        for name in (annotations.keys() & vars(Game).keys()) - vars(cls).keys():
            setattr(cls, name, dataclasses.field())  # required: the defaults above do not apply
        inherited = "discount" in cls.__dataclass_fields__
        if "discount" in annotations:
            annotations["discount"] = float
        elif not inherited and not isinstance(cls.discount, property):
            annotations["discount"] = float
            cls.discount = dataclasses.field(default=cls.discount, kw_only=True)
        cls.__annotations__ = annotations
        super().__init_subclass__()

    def _validate(self) -> None:
        check_count(self, "num_actions")
        check_range(self, "discount", high=1)
        if not isinstance(self.noise, Noise):
            raise TypeError(
                f"{type(self).__name__}.noise is {self.noise!r}; "
                "use Key(), Normal(), Uniform(), Choice(...) or None."
            )

    def _overrides(self, method: str) -> bool:
        return method in vars(self) or getattr(type(self), method) is not getattr(Game, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        """A method as it was traced, if the game is frozen; see `freeze`."""
        code = vars(self).get("_code")
        if code and method in code.methods and code.precision == jnp.result_type(float):
            return code.methods[method](self, *arguments)
        if method == "chances":
            return self.noise.weights(self, *arguments)
        return getattr(self, method)(*arguments)

    def step(self, state: State, action: Array, noise: Any) -> tuple[State, Any]:
        """The next state and the maximizer's reward."""
        raise NotImplementedError(f"{type(self).__name__} needs step(state, action, noise).")

    def sample_state(self, key: Array) -> State:
        """One of the states that the answer must be good on. Default: `initial_state`."""
        if not overrides(self, "initial_state"):
            raise NotImplementedError(
                f"{type(self).__name__} needs sample_state(key) or initial_state(key): "
                "it shows the shape of one state."
            )
        return self.initial_state(key)

    def initial_state(self, key: Array) -> State:
        """Where episodes begin. Default: `sample_state`."""
        return self.sample_state(key)

    def maximizer(self, state: State) -> Any:
        """Whether the maximizer moves. Default: always."""
        return True

    def legal(self, state: State) -> Any:
        """The mask [num_actions] of legal actions. Default: all."""
        return jnp.ones(self.num_actions, bool)

    def terminal(self, state: State) -> Any:
        """Whether the game is over; such a state is worth 0. Default: never."""
        return False

    def features(self, state: State) -> Any:
        """The vector that regressors see. Default: the flattened state."""
        return flatten(state)


class Wrapper(Game):
    """A game that is `source`, but for what a subclass overrides."""

    source: Game

    discount = property(lambda self: self.source.discount)
    num_actions = property(lambda self: self.source.num_actions)
    mover_view = property(lambda self: self.source.mover_view)
    value_bound = property(lambda self: self.source.value_bound)

    @property
    def noise(self) -> Any:
        noise = self.source.noise
        if isinstance(noise, Choice):  # its function may take the game, which must be the source
            return Choice(lambda state, action: self.source._call("chances", state, action))
        return noise

    def _overrides(self, method: str) -> bool:
        own = getattr(type(self), method) is not getattr(Wrapper, method)
        return own or self.source._overrides(method)

    def replace(self, **fields: Any) -> Any:
        if "discount" in fields:
            fields["source"] = self.source.replace(discount=fields.pop("discount"))
        return super().replace(**fields)

    def step(self, state: State, action: Array, noise: Any) -> tuple[State, Any]:
        return self.source._call("step", state, action, noise)

    def sample_state(self, key: Array) -> State:
        return self.source._call("sample_state", key)

    def initial_state(self, key: Array) -> State:
        return self.source._call("initial_state", key)

    def maximizer(self, state: State) -> Any:
        return self.source._call("maximizer", state)

    def legal(self, state: State) -> Any:
        return self.source._call("legal", state)

    def terminal(self, state: State) -> Any:
        return self.source._call("terminal", state)

    def features(self, state: State) -> Any:
        return self.source._call("features", state)


def flatten(state: State) -> Array:
    return jnp.concatenate([jnp.ravel(x).astype(float) for x in jax.tree.leaves(state)])


def overrides(game: Game, method: str) -> bool:
    """Whether the game replaces a default, so that work for an unused feature can be left out."""
    return game._overrides(method)


class Plan(Struct):
    """What a search found, for states with batch shape [...].

    Attributes:
        q: [..., A]. Illegal actions hold the mover's worst value, ∓1e30.
        value: [...]. NaN where the simulator gave NaN or a live state had no legal action.
            `PUCT` and `GumbelMCTS` give mean returns here and in `q`, unless a value is proven,
            the leaves are flat, or `exact_leaves` is set.
        action: [...], the best legal action. A tree search picks among the well-tried ones.
        policy: [..., A], the improved policy.
        transitions: Simulator calls for the whole batch, as an exact Python int.
        visits: [..., A], the simulations through each action; None without a tree.
    """

    q: Array
    value: Array
    action: Array
    policy: Array
    transitions: int
    visits: Array | None = None


class Solution(Struct):
    """A value and a policy, with an error. It is a pytree, and so are `value` and `policy`.

    Attributes:
        value: Maps states [...] to the maximizer's values [...]; NaN well outside those solved.
        policy: Maps states [...] to action probabilities [..., A].
        error: The sup-norm error of `value`: a bound from `value_iteration`, else an audit's.
        converged: Whether `error`, and what the policy loses, are within the tolerance.
        transitions: Simulator calls spent, those for the error included.
        history: Sequences with one entry for each iteration or stage.
        message: Why the solver stopped.
        model: From `IterVAML`, the fitted model.
    """

    value: Any
    policy: Any
    error: float
    converged: Any
    transitions: float
    history: dict[str, Any]
    message: str = ""
    model: Game | None = None

    def action(self, states: State) -> Array:
        """The most probable actions [...]; -1 where the policy is NaN, as at an unknown state."""
        policy = self.policy(states)
        return jnp.where(jnp.isnan(policy).any(-1), -1, policy.argmax(-1))

    def __repr__(self) -> str:
        names = "error", "converged", "transitions", "message"
        return f"Solution({', '.join(f'{name}={getattr(self, name)}' for name in names)})"
