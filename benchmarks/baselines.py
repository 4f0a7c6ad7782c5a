"""Depth-2, width-30 sparse sampling of the case study, as people write it without jaxeis."""

import jax
import jax.numpy as jnp
import numba
import numpy as np
from scipy.special import ndtri

from tests.oracles import case_study

WIDTH, NODES = 30, 2201
MOVES = np.float32(0.1) * np.arange(1, 6, dtype=np.float32)
LEAVES = case_study()(np.linspace(-1.1, 1.1, NODES)).astype(np.float32)


def leaf(state, xp=jnp, table=LEAVES):
    return xp.asarray(table)[xp.clip((state * 1000 + 1100.5).astype(xp.int32), 0, NODES - 1)]


def numpy_values(rng, states, table=LEAVES):
    """Independent draws, on batches that fit the cache."""

    def level(s, depth):
        if depth == 0:
            return leaf(s, np, table)
        size, low = (
            abs(s)[..., None],
            np.where(s > 0, np.float32(-1.1), np.float32(0.1))[..., None, None],
        )
        after = rng.standard_normal((*s.shape, 5, WIDTH), np.float32)
        after += (MOVES - size)[..., None]
        q = (
            3 * (size - 0.5) ** 2
            - MOVES
            + 0.8 * level(np.clip(after, low, low + 1, out=after), depth - 1).mean(-1)
        )
        return np.where(s > 0, q.max(-1), q.min(-1))

    return np.concatenate([level(part, 2) for part in np.array_split(states, len(states) // 4)])


def numpy_recipe(seed, queries, iterations=15, cells=24):
    """The paper's experiment; returns the value as a function."""
    rng, table = np.random.default_rng(seed), np.zeros(NODES, np.float32)

    def cell(s):
        return np.clip(((abs(s) - 0.1) * cells).astype(int), 0, cells - 1) + cells * (s > 0)

    for _ in range(iterations):
        states = (rng.uniform(0.1, 1.1, queries) * rng.choice([-1, 1], queries)).astype(np.float32)
        sums, counts = (
            np.bincount(cell(states), w, 2 * cells)
            for w in (numpy_values(rng, states, table), None)
        )
        table = (sums / np.maximum(counts, 1))[cell(np.linspace(-1.1, 1.1, NODES))].astype(
            np.float32
        )
    return lambda s: leaf(s, np, table)


@jax.jit
def nested_vmap(key, states):
    def value(key, s, depth):
        if depth == 0:
            return leaf(s)

        def sample(key, move):
            now, later = jax.random.split(key)
            low = jnp.where(s > 0, -1.1, 0.1)
            return value(
                later, jnp.clip(move - abs(s) + jax.random.normal(now), low, low + 1), depth - 1
            )

        means = jax.vmap(jax.vmap(sample, (0, None)))(
            jax.random.split(key, (5, WIDTH)), MOVES
        ).mean(1)
        q = 3 * (abs(s) - 0.5) ** 2 - MOVES + 0.8 * means
        return jnp.where(s > 0, q.max(), q.min())

    return jax.vmap(lambda key, s: value(key, s, 2))(jax.random.split(key, len(states)), states)


def _level(below, which):
    @numba.njit(fastmath=True)
    def value(s, draws):
        sign, low, best = (1.0, -1.1, -1e9) if s > 0 else (-1.0, 0.1, -1e9)
        for move in MOVES:
            total = 0.0
            for k in range(WIDTH):
                z = draws[which, k] if len(draws) else np.random.standard_normal()
                total += below(min(max(move - abs(s) + z, low), low + 1), draws)
            best = max(best, sign * (3 * (abs(s) - 0.5) ** 2 - move + 0.8 * total / WIDTH))
        return sign * best

    return value


_numba_leaf = numba.njit(
    lambda s, _: LEAVES[min(max(int(s * 1000 + 1100.5), 0), NODES - 1)], fastmath=True
)
_numba_root = _level(_level(_numba_leaf, 1), 0)


@numba.njit(parallel=True)
def _numba_roots(states, draws):
    values = np.empty(len(states))
    for i in numba.prange(len(states)):
        values[i] = _numba_root(np.float64(states[i]), draws[i])
    return values


def numba_values(rng, states, shared):
    draws = rng.random((len(states), 2 * shared, WIDTH))
    return _numba_roots(states, ndtri((np.arange(WIDTH) + draws) / WIDTH))
