"""Which parts of a state cannot matter, proved from the traced program."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from . import backup, rules
from .core import Game, State
from .seeds import Seed


def idle_leaves(game: Game, policy: Callable[[State], Any] | None = None) -> tuple[int, ...]:
    """The indices of the state's pytree leaves that no value depends on, such as a step counter.

    They reach no reward, ending, mask, mover or probability, now or through later states. The
    proof is by dead code, so a leaf that is read to no effect, as in `0 * x`, is not listed.
    What a fixed `policy`, a function of one state, reads also matters.
    """
    spec = rules.state_spec(game)
    count = len(jax.tree.leaves(spec))
    if count == 1:
        return ()

    def move(state: State, action: Array, word: Array) -> Any:
        # The reward is NaN unless a `Choice`'s weights are sound, so it depends on them too.
        after = backup.simulate(game, state, action, Seed(word, word))
        view = rules.legal(game, state), rules.maximizer(game, state), rules.terminal(game, state)
        return after.state, after.reward, after.weight, view, policy(state) if policy else None

    program = jax.make_jaxpr(move)(spec, np.int32(0), np.uint32(0)).jaxpr
    always, matter = [True] * (len(program.outvars) - count), [False] * count
    while True:
        read = dce_jaxpr(program, matter + always)[1][:count]
        if read == matter:
            return tuple(index for index in range(count) if not matter[index])
        matter = read


def leaves_read(function: Callable[[Any], Any], argument: Any) -> list[bool]:
    """For each leaf of the argument, whether the result can depend on it."""
    program = jax.make_jaxpr(function)(argument).jaxpr
    return dce_jaxpr(program, [True] * len(program.outvars))[1]
