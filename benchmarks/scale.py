"""Memory and time as the work grows."""

import resource

import jax
import jax.numpy as jnp
import numpy as np

from jaxeis import EIS, Grid, SparseSampling, UniformStates
from jaxeis.games import CaseStudy

from .harness import KEY, in_fresh_process, once, race, report


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _search(depth, roots):
    states = np.linspace(0.1, 1.1, roots)
    return once(lambda: SparseSampling(depth, 30)(KEY, CaseStudy(), jnp.square, states))[0], _peak()


def memory(quick: bool) -> None:
    for depth, roots in [(1, 10)] if quick else [(3, 1000), (1, 10**6)]:
        seconds, peak = in_fresh_process(_search, depth, roots)
        report(
            f"depth {depth}, width 30, {roots:,} roots",
            f"{peak:.2f} GB, {seconds:.1f} s",
            "1.5 GB",
            peak <= 1.5,
        )


def growth(quick: bool) -> None:
    def step(queries=2048, width=32, cells=32):
        eis = EIS(SparseSampling(1, width), Grid(cells), UniformStates(queries))
        state = eis.init(KEY, CaseStudy())
        compiled = jax.jit(EIS.step).lower(eis, KEY, CaseStudy(), state).compile()
        return lambda: compiled(
            eis, KEY, CaseStudy(), state
        ), compiled.memory_analysis().temp_size_in_bytes

    usual = step()
    for name, size in {"queries": 20480, "width": 320, "cells": 320}.items():
        larger = step(**{name: size})
        small, large = race(usual[0], larger[0], repeats=15)
        ratios = large.warm / small.warm, larger[1] / usual[1]
        report(
            f"ten times the {name}",
            "{:.1f}x the time, {:.1f}x the memory".format(*ratios),
            "12x, 10x",
            ratios[0] <= 12 and ratios[1] <= 10,
        )
        if quick:
            return
    eis, game = EIS(), CaseStudy()
    state, marks = eis.step(KEY, game, eis.init(KEY, game))[0], []
    for count in 100, 1000:
        start = _peak()
        seconds = 0.0
        for _ in range(count):
            spent, (state, _) = once(lambda s=state: eis.step(jax.random.key(0), game, s))
            seconds += spent
        marks.append((seconds, 1e3 * (_peak() - start)))
    ratio = marks[1][0] / marks[0][0]
    report(
        "1,000 steps against 100",
        f"{ratio:.1f}x the time; the peak grows {marks[1][1]:.0f} MB",
        "12x",
        ratio <= 12,
    )


PARTS = [memory, growth]
