"""Networks as flat arrays, and minibatch gradient descent inside one compiled loop."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .seeds import Seed, normal
from .struct import Struct

# Flax and Optax are imported where they are used: together they would double the import time.

EXAMPLES = "examples"  # the name of the mapped axis over which BatchNorm takes its statistics


def descend(
    key: Array,
    loss: Callable[[Any, Array, Seed], Array],
    params: Any,
    rows: int,
    settings: Any,
) -> Any:
    """Minimise `loss(params, row indices, seed)`.

    `settings` has `steps`, `batch_size`, `optimizer` and `learning_rate`. Without an optimiser,
    Adam warms up and then decays to 0, so that each fit ends without minibatch noise. An optimiser
    that asks for the loss, as a line search does, gets that of the minibatch.
    """
    import optax

    steps, optimizer = settings.steps, settings.optimizer
    if optimizer is None:
        shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 10, steps + 1)
        optimizer = optax.adam(lambda step: settings.learning_rate * shape(step), b2=0.99)
    optimizer = optax.with_extra_args_support(optimizer)

    def update(carry: Any, seed: Seed) -> tuple[Any, None]:
        params, memory = carry
        chosen = jnp.arange(rows, dtype=jnp.int32)
        if settings.batch_size < rows:
            bits = seed.bits(jnp.arange(settings.batch_size))
            chosen = (bits % rows).astype(jnp.int32)
        draws = seed.child(0)

        def value_fn(params: Any) -> Array:
            return loss(params, chosen, draws)

        value, grad = jax.value_and_grad(value_fn)(params)
        updates, memory = optimizer.update(
            grad, memory, params, value=value, grad=grad, value_fn=value_fn
        )
        return (optax.apply_updates(params, updates), memory), None

    seeds = Seed.of(key).child(jnp.arange(steps))
    return jax.lax.scan(update, (params, optimizer.init(params)), seeds)[0][0]


@dataclasses.dataclass(frozen=True)
class _Form:
    graph: Any
    structure: Any


class Network(Struct):
    """A Flax NNX module, whose graph is `form`; or a perceptron, whose activation it names.

    The perceptron is plain arrays because NNX can lag behind JAX, and then fails to import.
    """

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
        params, counts = [], [(m + 1) * n for m, n in itertools.pairwise(sizes)]
        draws = jnp.split(normal(Seed.of(key).uniform(jnp.arange(sum(counts)))), np.cumsum(counts))
        for part, outputs in zip(draws, sizes[1:], strict=False):
            kernel, bias = part[outputs:].reshape(-1, outputs), part[:outputs]
            params += [kernel * (2 / len(kernel)) ** 0.5, bias / 2]  # biases spread the bends out
        # With many inputs some are irrelevant, and their first weights would be slow to unlearn.
        params[0] *= min(1, 4 / sizes[0])
        last = map(jnp.zeros_like, params[-2:])
        return Network((*params[:-2], *last), (), "linear" if linear else "silu")

    def __call__(self, x: Array, training: bool = False) -> Any:
        """The output at one input. In `training`, call it under a `vmap` named `EXAMPLES`."""
        if isinstance(self.form, _Form):
            return self._module(training)(x)
        for layer, (kernel, bias) in enumerate(
            zip(self.params[::2], self.params[1::2], strict=True)
        ):
            x = jax.nn.silu(x) if layer and self.form == "silu" else x
            x = jnp.matmul(x, kernel, precision="highest") + bias  # a GPU's default is TF32
        return x

    def calibrated(self, inputs: Array) -> "Network":
        """The network whose BatchNorm layers hold the statistics of inputs [N, D]."""
        if not isinstance(self.form, _Form) or not _batch_norms(self._module(training=False)):
            return self
        from flax import nnx

        def statistics(x: Array) -> tuple[Array, ...]:
            module = self._module(training=True)
            module(x)
            states = nnx.split(module, nnx.Param, ...)[1:]
            fixed = jax.tree.leaves(states)[len(self.params) :]
            return tuple(x.astype(old.dtype) for x, old in zip(fixed, self.fixed, strict=True))

        return self.replace(fixed=jax.vmap(statistics, out_axes=None, axis_name=EXAMPLES)(inputs))

    def _module(self, training: bool) -> Any:
        from flax import nnx

        states = jax.tree.unflatten(self.form.structure, self.params + self.fixed)
        module = nnx.merge(self.form.graph, *states)
        for layer in _batch_norms(module) if training else ():
            # With no momentum, a call leaves this batch's statistics in the layer.
            layer.use_running_average, layer.axis_name, layer.momentum = False, EXAMPLES, 0.0
            # Flax would keep them in 32 bits, even under x64.
            layer.mean, layer.var = (
                nnx.BatchStat(x[...].astype(float)) for x in (layer.mean, layer.var)
            )
        return module


def _batch_norms(module: Any) -> list[Any]:
    from flax import nnx

    return [layer for _, layer in nnx.iter_graph(module) if isinstance(layer, nnx.BatchNorm)]
