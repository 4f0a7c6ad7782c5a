"""Timing and reporting."""

import concurrent.futures
import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats

KEY = jax.random.key(0)


class Timing(NamedTuple):
    first: float
    warm: float
    result: Any


def machine() -> str:
    return f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}"


def scaled(roots: int) -> int:
    """A CPU's batch size, enlarged to fill an accelerator."""
    return roots if jax.default_backend() == "cpu" else 32 * roots


def once(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def race(*runs: Callable[[], Any], repeats: int = 5, rest: float = 0) -> list[Timing]:
    """First calls, then medians of warm calls taken in turn, so that drift hits all alike.

    `rest` seconds between calls let the last one's threads stop spinning and free its memory.
    """
    firsts = [once(run) for run in runs]

    def timed(run: Callable[[], Any]) -> float:
        time.sleep(rest)
        return once(run)[0]

    warm = np.median([[timed(run) for run in runs] for _ in range(repeats)], 0)
    return [
        Timing(first, float(t), result) for (first, result), t in zip(firsts, warm, strict=True)
    ]


def report(measure: str, figure: str, target: str = "", met: Any = None) -> None:
    target = "" if "--quick" in sys.argv else target  # targets are for the full sizes
    verdict = "" if met is None else " met" if met else " MISSED"
    print(f"{measure}: {figure}" + (f"  [target {target}{verdict}]" if target else ""), flush=True)


def interval(samples: Any) -> str:
    """The mean, and the half-width of its 95% interval."""
    width = (
        stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples) if len(samples) > 1 else np.nan
    )
    return f"{np.mean(samples):.3g} ± {width:.2g}"


def fresh_processes(count: int = 1) -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with fresh_processes() as pool:
        return pool.submit(function, *arguments).result()


def installed(peer: str) -> bool:
    found = importlib.util.find_spec(peer) is not None
    if not found:
        print(f"({peer} is not installed, so it is left out)")
    return found
