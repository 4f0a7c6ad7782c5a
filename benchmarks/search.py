"""Sparse sampling on the case study: depth 2, width 30, with a table of exact values as leaves."""

import jax
import numpy as np

import jaxeis
from jaxeis.games import CaseStudy
from tests.oracles import case_study

from . import baselines
from .harness import KEY, race, report, scaled


def rates(quick: bool) -> None:
    rng, roots = np.random.default_rng(0), 16 if quick else scaled(1024)
    states = (rng.uniform(0.1, 1.1, roots) * rng.choice([-1, 1], roots)).astype(np.float32)

    def ours(independent: bool):
        search = jaxeis.SparseSampling(2, 30, independent=independent)
        run = jax.jit(lambda key, states: search(key, CaseStudy(), baselines.leaf, states).value)
        return lambda: run(KEY, states)

    runs = {
        "NumPy": lambda: baselines.numpy_values(rng, states),
        "Numba": lambda: baselines.numba_values(rng, states, False),
        "nested vmap": lambda: baselines.nested_vmap(KEY, states[:1024]),
        "Numba, shared strata": lambda: baselines.numba_values(rng, states, True),
        "jaxeis": ours(False),
        "jaxeis, independent": ours(True),
    }
    rate, error = {}, {}
    for name, timing in zip(runs, race(*runs.values(), rest=0.3 * (not quick)), strict=True):
        count = len(timing.result)
        rate[name] = count * 150 * 151 / timing.warm
        error[name] = np.sqrt(np.mean((timing.result - case_study()(states[:count])) ** 2))
        report(
            name,
            f"{rate[name] / 1e6:.0f} M/s, RMSE {error[name]:.4f}, first call {timing.first:.1f} s",
        )
    best = max(list(runs)[:3], key=rate.get)
    for ours, peer, target in (
        ("jaxeis", best, 25),
        ("jaxeis", "Numba, shared strata", 1),
        ("jaxeis, independent", best, 2),
    ):
        ratio = rate[ours] / rate[peer]
        report(f"{ours} against {peer}", f"{ratio:.2f}x", f"{target}x", ratio >= target)
    ratio = error[best] / error["jaxeis"]
    report(f"error against {best}", f"{ratio:.1f} times less", "5", ratio >= 5)


PARTS = [rates]
