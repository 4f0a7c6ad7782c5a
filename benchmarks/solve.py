"""`solve`: its cost, the honesty of its error, and problems with closed forms."""

import jax
import numpy as np

import jaxeis
from jaxeis import games
from tests import oracles

from .harness import KEY, once, report


def cost(quick: bool) -> None:
    from .baselines import numpy_recipe

    seconds, solution = once(lambda: jaxeis.solve(KEY, games.CaseStudy()))
    theirs, value = once(lambda: numpy_recipe(0, 64 if quick else 4096))
    errors = oracles.case_error(solution.value), oracles.case_error(value)
    figure = (
        f"{seconds:.1f} s and error {errors[0]:.4f}, against {theirs:.1f} s and {errors[1]:.3f}"
    )
    report(
        "first solve against the paper's recipe in NumPy",
        figure,
        "5x",
        theirs > 5 * seconds and errors[0] < errors[1],
    )
    for tolerance, target in (0.01, 5e6), (0.001, 1e8):
        seconds, solution = once(lambda t=tolerance: jaxeis.solve(KEY, games.CaseStudy(), t))
        error = oracles.case_error(solution.value)
        figure = f"{solution.transitions:.2g} transitions, {seconds:.2f} s, true error {error:.2g}"
        report(
            f"solve to {tolerance}",
            figure,
            f"{target:.0g}",
            solution.transitions <= target and error <= tolerance,
        )


def honesty(quick: bool) -> None:
    rng, ratios = np.random.default_rng(1), []
    for seed in range(2 if quick else 40):
        discount, std = rng.choice([0.5, 0.7, 0.8, 0.9, 0.95]), rng.choice([0.1, 0.3, 1.0, 2.0])
        solution = jaxeis.solve(
            jax.random.key(seed), games.CaseStudy(discount, std), rng.choice([0.03, 0.01, 0.003])
        )
        ratios.append(solution.error / oracles.case_error(solution.value, discount, std))
    covered, median = np.mean(np.array(ratios) >= 1), np.median(ratios)
    figure = (
        f"at least the truth in {covered:.0%}; "
        f"{min(ratios):.1f} times it at least, {median:.1f} at the median"
    )
    report("Solution.error", figure, "95%, 5", covered >= 0.95 and median <= 5)


def known(quick: bool) -> None:
    wear, totals, rows = np.linspace(0, 10, 5001), np.linspace(0, 1, 2001), []
    showdown, budget = games.ShowcaseShowdown(), 1e6 if quick else 1e8
    for key in jax.random.split(KEY, 1 if quick else 5):
        first, second = (
            jaxeis.solve(key, games.Replacement(), budget=budget),
            jaxeis.solve(key, showdown, budget=budget),
        )
        stops = second.action(games.Spins(totals >= 0, 1 - totals, 0 * totals)).argmin()
        rows.append(
            [
                abs(first.value(wear) - oracles.replacement(wear)).max(),
                wear[first.action(wear).argmax()] - oracles.THRESHOLD,
                second.value(showdown.initial_state(key)) - 0.4249857,
                totals[stops] - 0.5705565,
            ]
        )
    targets = {
        "replacement, value": 0.05,
        "replacement, threshold": 0.02,
        "Showdown, value": 0.002,
        "Showdown, threshold": 0.005,
    }
    for (name, target), worst in zip(targets.items(), np.abs(rows).max(0), strict=True):
        report(f"{name}, worst error", f"{worst:.2g}", str(target), worst <= target)


PARTS = [cost, honesty, known]
