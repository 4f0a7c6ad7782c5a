"""Sum rewards along a Markov chain: by sweeps, by a Krylov method, or by factoring."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import sparse

from .graph import strong_parts

SWEEPS = 24  # at most, between improvements of a policy that is still changing
SMALL_CYCLE = 32  # states; factoring in order multiplies the entries by at most this


def each(function: Any, *arguments: Any) -> list[Any]:
    """`map`, on threads: NumPy and SciPy release the interpreter's lock."""
    first, *rest = zip(*arguments, strict=True)
    futures = [_threads(os.getpid()).submit(function, *part) for part in rest]
    return [function(*first), *(future.result() for future in futures)]


@functools.cache
def _threads(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


def accumulate(
    chains: list[Any], gain: np.ndarray, goal: float, insist: bool, shift: float = 0
) -> np.ndarray:
    """x = gain + chain @ x, to a residual of `goal`; with `insist`, at any cost.

    `chains` are the chain's blocks of rows. `shift` sums a constant's geometric series, if known.
    """
    scale = max(gain.max(), -gain.min(), 1e-300)  # keeps single precision in range
    term, goal = (gain / scale).astype(chains[0].dtype), goal / scale
    total, spread, cuts = term.copy(), np.inf, np.cumsum([x.shape[0] for x in chains])[:-1]
    spare = np.empty_like(term)

    def advance(chain: Any, total: np.ndarray, out: np.ndarray) -> tuple[float, float]:
        out[:] = chain @ term
        total += out
        return out.min(), out.max()

    totals, outs = np.split(total, cuts), [np.split(x, cuts) for x in (term, spare)]
    for sweep in range(1, 100_000 if insist else SWEEPS):
        lows, highs = zip(*each(advance, chains, totals, outs[sweep % 2]), strict=True)
        term, spare, low, high = spare, term, float(min(lows)), float(max(highs))
        if high - low <= goal or (sweep % SWEEPS == 0 and high - low > 0.9 * spread):
            break
        spread = high - low if sweep % SWEEPS == 0 else spread
    if high - low > goal and insist:
        return scale * _solve_linear(sparse.vstack(chains, "csr"), gain / scale, goal, total)
    return scale * (total.astype(float) + shift * (low + high) / 2)


def _solve_linear(chain: Any, gain: np.ndarray, goal: float, guess: np.ndarray) -> np.ndarray:
    """For chains that mix slowly. Krylov suits tangled ones; those that defeat it factor well."""
    from scipy.sparse.linalg import bicgstab, splu

    system = sparse.eye_array(len(gain), format="csr") - chain
    if len(gain) > 1000:
        labels = strong_parts(chain)
        # SciPy numbers the parts from the ends backwards, which makes the system block triangular.
        ordered = (np.repeat(labels, np.diff(chain.indptr)) >= labels[chain.indices]).all()
        if ordered and np.bincount(labels).max() <= SMALL_CYCLE:
            order, x = labels.argsort(), np.empty_like(gain)
            factors = splu(system[order][:, order].tocsc(), "NATURAL", diag_pivot_thresh=0, relax=1)
            x[order] = factors.solve(gain[order])
            return x
        with np.errstate(all="ignore"):
            x, _ = bicgstab(system, gain, guess, rtol=1e-10, atol=goal, maxiter=200)
            if abs(system @ x - gain).max() <= max(goal, 1e-6 * abs(gain).max()):
                return x
    return splu(system.tocsc()).solve(gain)
