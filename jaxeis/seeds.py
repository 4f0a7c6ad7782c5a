"""Counter-based random streams: a few integer multiplications for each draw.

JAX's generators cost more on a CPU than most simulators' steps, and take long to compile. A seed
is derived from the caller's key, and its draws depend only on the seed and an index, so results
do not change with batching, chunking or sharding.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_GOLDEN = np.uint32(0x9E3779B9)
_SALTS = np.arange(1, 5, dtype=np.uint32) * _GOLDEN


def mix(x: Array) -> Array:
    """A bijection of uint32 with full avalanche (constants from Wellons' hash prospector)."""
    x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
    x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
    return x ^ (x >> 15)


def unit(bits: Array) -> Array:
    """uint32 to a float strictly between 0 and 1."""
    return ((bits >> 9).astype(jnp.int32).astype(float) + 0.5) * 2.0**-23


def normal(u: Array) -> Array:
    """The standard normal at which a share `u`, in (0, 1), lies below."""
    return math.sqrt(2) * jax.lax.erf_inv(jnp.maximum(2 * u - 1, 2.0**-24 - 1))


class Seed(NamedTuple):
    """64 bits of state, as two uint32 arrays of one shape. Indices broadcast against them."""

    low: Array
    high: Array

    @staticmethod
    def of(key: Any, xp: Any = jnp) -> "Seed":
        """The seed of a typed or raw PRNG key. With NumPy for `xp`, its children need no device."""
        seed = Seed(xp.uint32(0), xp.uint32(0))
        for low, high in xp.asarray(jax.random.key_data(as_key(key))).reshape(-1, 2):
            seed = Seed(seed.low ^ low, seed.high ^ high).child(np.uint32(2**31))
        return seed

    def bits(self, index: Any = 0) -> Array:
        """Random uint32, one for each index."""
        index = jnp.asarray(index).astype(jnp.uint32)
        return mix(mix(index * _GOLDEN + self.low) ^ self.high)

    def child(self, index: Any) -> "Seed":
        """An independent stream for each index."""
        if isinstance(self.low, Array) or isinstance(index, Array):
            return _scramble(self, jnp.asarray(index))
        with np.errstate(over="ignore"):
            return functools.reduce(_swap, _SALTS, _indexed(np, self, np.asarray(index)))

    def fork(self, index: Any) -> "Seed":
        """A cheaper `child`, for a stream that gives a few draws and has no children."""
        low = self.bits(index)
        return Seed(low, jnp.broadcast_to(~self.high, low.shape))

    def uniform(self, index: Any = 0) -> Array:
        return unit(self.bits(index))

    def key(self) -> Array:
        """A typed PRNG key, for simulators that draw their own noise."""
        return jax.random.wrap_key_data(jnp.stack(self, -1), impl="threefry2x32")


@jax.jit
def _scramble(seed: Seed, index: Array) -> Seed:
    """A Feistel network. It must stay a loop, which XLA never fuses across: LLVM's compile time
    is exponential in the length of a fused chain of `mix`."""
    return jax.lax.scan(lambda *x: (_swap(*x), None), _indexed(jnp, seed, index), _SALTS)[0]


def _indexed(xp: Any, seed: Seed, index: Any) -> Seed:
    return Seed(*xp.broadcast_arrays(seed.high, seed.low + index.astype(np.uint32) * _GOLDEN))


def _swap(seed: Seed, salt: Any) -> Seed:
    return Seed(seed.high, seed.low ^ mix(seed.high + salt))


def as_key(key: Any) -> Array:
    """One typed key, from either kind of key."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"Expected a PRNG key such as jax.random.key(0), not {type(key).__name__}.")
    if key.shape:
        raise ValueError(f"Expected one PRNG key, not {key.shape} of them; each root gets its own.")
    return key


def split(key: Any, count: int) -> list[Array]:
    """`count` independent keys, like `jax.random.split` but quicker to compile."""
    return _split(as_key(key), count)


@functools.partial(jax.jit, static_argnums=1)
def _split(key: Array, count: int) -> list[Array]:
    return list(many_keys(key, count))


def many_keys(key: Array, count: int) -> Array:
    """The keys of `split`, as one array [count]."""
    return Seed.of(key).child(jnp.arange(count)).key()


@jax.jit
def nth_key(key: Array, index: Any) -> Array:
    """The key of `split` at this index."""
    return Seed.of(key).child(index).key()


def pick(probabilities: Array, u: Array) -> Array:
    """The index at which `u`, in (0, 1), falls among `probabilities` [K]. Never one of zero."""
    total = jnp.cumsum(probabilities)
    return jnp.argmax((total >= u * total[-1]) & (probabilities > 0)).astype(jnp.int32)
