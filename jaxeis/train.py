"""Networks as flat arrays, and minibatch gradient descent inside one compiled loop."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .seeds import Seed, split
from .struct import Struct

# Flax and Optax are imported where they are used: together they would double the import time.


def descend(
    key: Array,
    loss: Callable[[Any, Array, Seed], Array],
    params: Any,
    rows: int,
    settings: Any,
) -> Any:
    """Minimise `loss(params, row indices, seed)`.

    `settings` has `steps`, `batch_size`, `optimizer` and `learning_rate`. Without an optimiser,
    Adam warms up and then decays to 0, so that each fit ends without minibatch noise.
    """
    import optax

    steps, optimizer = settings.steps, settings.optimizer
    if optimizer is None:
        shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 10, steps + 1)
        optimizer = optax.adam(lambda step: settings.learning_rate * shape(step), b2=0.99)

    def update(carry: Any, seed: Seed) -> tuple[Any, None]:
        params, memory = carry
        chosen = jnp.arange(rows, dtype=jnp.int32)
        if settings.batch_size < rows:
            bits = seed.bits(jnp.arange(settings.batch_size))
            chosen = (bits % rows).astype(jnp.int32)
        gradient = jax.grad(loss)(params, chosen, seed.child(0))
        updates, memory = optimizer.update(gradient, memory, params)
        return (optax.apply_updates(params, updates), memory), None

    seeds = Seed.of(key).child(jnp.arange(steps))
    return jax.lax.scan(update, (params, optimizer.init(params)), seeds)[0][0]


@dataclasses.dataclass(frozen=True)
class _Form:
    graph: Any
    structure: Any


class Network(Struct):
    """A Flax NNX module as a pytree of arrays. `form` is its graph, or an MLP's layer sizes."""

    params: tuple[Array, ...]
    fixed: tuple[Array, ...]
    form: Any

    @staticmethod
    def of(module: Any) -> "Network":
        from flax import nnx

        if not isinstance(module, nnx.Module):
            raise TypeError(f"Expected a flax.nnx.Module instance, not {module!r}.")
        module = nnx.clone(module)
        module.eval()
        graph, *states = nnx.split(module, nnx.Param, ...)
        params, fixed = states
        form = _Form(graph, jax.tree.structure((params, fixed)))
        return Network(tuple(jax.tree.leaves(params)), tuple(jax.tree.leaves(fixed)), form)

    @staticmethod
    def mlp(key: Array, sizes: tuple[int, ...], linear: bool = False) -> "Network":
        """A SiLU perceptron with these layer sizes, whose output starts at 0."""
        shapes = [x.shape for x in _mlp(sizes, linear).params]
        params = [
            jax.random.normal(key, shape) * (2 / shape[0]) ** 0.5
            if len(shape) == 2
            else 0.5 * jax.random.normal(key, shape)  # spreads the bends over the inputs' range
            for key, shape in zip(split(key, len(shapes)), shapes, strict=True)
        ]
        return Network((*params[:-2], *map(jnp.zeros_like, params[-2:])), (), (sizes, linear))

    def __call__(self, x: Array) -> Any:
        from flax import nnx

        form = _mlp(*self.form).form if isinstance(self.form, tuple) else self.form
        return nnx.merge(form.graph, *jax.tree.unflatten(form.structure, self.params + self.fixed))(
            x
        )


@functools.cache
def _mlp(sizes: tuple[int, ...], linear: bool) -> Network:
    """The graph of a perceptron, with shapes in place of its weights."""
    from flax import nnx

    def build() -> Any:
        rngs = nnx.Rngs(0)
        layers: list[Any] = []
        for inputs, outputs in itertools.pairwise(sizes):
            layers += [nnx.Linear(inputs, outputs, rngs=rngs), jax.nn.silu]
        return Network.of(nnx.Sequential(*layers[: -1 : 1 + linear]))

    return jax.eval_shape(build)
