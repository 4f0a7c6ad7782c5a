"""Keep table look-ups from slowing the arithmetic around them on a CPU.

XLA fuses a simulator and a tabulated value into one loop, and LLVM then leaves that whole loop
scalar because of the look-up. Running the look-ups in a branch, which XLA never fuses across,
lets everything before them vectorise.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Var

from .batch import on_cpu


def add_apart(total: Array, term: Callable[[], Array], always: Array) -> Array:
    """`total + term()`, with the look-ups in `term` and what follows them in a loop of their own.

    `always` is a traced True that the compiler cannot foresee.
    """
    if not on_cpu():
        return total + term()
    closed = jax.make_jaxpr(term)()
    program = closed.jaxpr
    late: set[Var] = set()
    head, tail = [], []
    indices = set(_inputs(x.invars[1] for x in program.eqns if _is_lookup(x, total.size)))
    for equation in program.eqns:
        # The indices' last axis of 1 is added inside the branch, or they would be copied.
        widens = equation.primitive is jax.lax.broadcast_in_dim_p and equation.outvars[0] in indices
        follows = not late.isdisjoint(_inputs(equation.invars))
        if widens or follows or _is_lookup(equation, total.size):
            late.update(equation.outvars)
            tail.append(equation)
        else:
            head.append(equation)
    if late.isdisjoint(_inputs(program.outvars)):
        return total + jax.core.eval_jaxpr(program, closed.consts)[0]
    used = dict.fromkeys(var for equation in tail for var in _inputs(equation.invars))
    crossing = [var for var in used if var not in late]
    unnamed = program.debug_info.with_unknown_names()
    before = program.replace(eqns=head, outvars=crossing, debug_info=unnamed)
    after = program.replace(constvars=[], invars=crossing, eqns=tail, debug_info=unnamed)
    values = jax.core.eval_jaxpr(before, closed.consts)
    return jax.lax.cond(
        always, lambda t: t + jax.core.eval_jaxpr(after, [], *values)[0], lambda t: t, total
    )


def made_whole(make: Callable[[], Array], always: Array) -> Array:
    """`make()`, written out once. Fused into its readers, a transpose stops vectorising."""
    if not on_cpu():
        return make()
    like = jax.eval_shape(make)
    return jax.lax.cond(always, make, lambda: jax.numpy.zeros(like.shape, like.dtype))


def _is_lookup(equation: Any, lanes: int) -> bool:
    """A gather, for every lane, from a table that the lanes share."""
    return (
        equation.primitive is jax.lax.gather_p
        and not equation.params["dimension_numbers"].operand_batching_dims
        and equation.outvars[0].aval.size >= lanes
    )


def _inputs(atoms: Any) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]
