"""The audit's programs, bound to one solution.

The audit is written once for NumPy and for JAX. On the host its loops call these programs, which
then compile once for every stage; under a caller's `jit` they are part of that program.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .core import Game
from .functions import Value
from .measure import Measured, measure, measure_on_host
from .seeds import Seed
from .walk import Place, Walk, look, look_on_host, walk, walk_on_host


class Prober(NamedTuple):
    """The programs take and give arrays of `xp`, which is NumPy or JAX's."""

    xp: Any
    seed: Seed
    walk_from: Callable[..., Walk]
    measure: Callable[..., Measured]
    look: Callable[..., tuple[Array, Array, Array]]

    @staticmethod
    def of(xp: Any, seed: Seed, game: Game, value: Value, policy: Any) -> "Prober":
        def bind(program: Any, *fixed: Any) -> Any:
            return lambda *rest: jax.tree.map(xp.asarray, program(*fixed, *rest))

        programs: Any = walk, measure, jax.vmap(look, (None, 0))
        if xp is np:  # on one device, wherever the fit was
            game, value, policy = jax.device_put(jax.device_get((game, value, policy)))
            programs, seed = (
                (walk_on_host, measure_on_host, look_on_host),
                jax.tree.map(np.asarray, seed),
            )
        fixed = (game, policy), (game, value, policy), (game,)
        return Prober(xp, seed, *(bind(f, *x) for f, x in zip(programs, fixed, strict=True)))

    def seeds(self, purpose: int, index: Any, count: int) -> Seed:
        """Streams [count], fresh for each purpose and index."""
        return self.seed.child(purpose).child(index * count + self.xp.arange(count))

    def walk(self, index: Any, origins: Place, stride: Any, guided: Any) -> Walk:
        """The audit's walk of this index."""
        return self.walk_from(self.seeds(0, index, len(origins.age)), origins, stride, guided)

    def repeat(self, start: int, stop: Any, step: Callable[[Any, Any], Any], carry: Any) -> Any:
        """`fori_loop`."""
        if self.xp is jnp:
            return jax.lax.fori_loop(start, stop, step, carry)
        indices = np.arange(start, stop, dtype=np.int32)
        return functools.reduce(lambda x, index: step(index, x), indices, carry)
