"""`solve`: its cost, the honesty of its error, and problems with closed forms."""

import functools

import gymnax
import jax
import numpy as np

import jaxeis
from jaxeis import games
from tests import oracles
from tests.planted import NOISES, planted, true_error
from tests.small import american_put

from .harness import KEY, fresh_processes, once, race, report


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
    for tolerance, budget in (0.01, 1e8), (0.01, 5e6), (0.001, 1e8):
        run = functools.partial(jaxeis.solve, KEY, games.CaseStudy(), tolerance, budget=budget)
        ((_, seconds, solution),) = race(run, repeats=3)
        error = oracles.case_error(solution.value)
        figure = f"{solution.transitions:.2g} transitions, {seconds:.2f} s, true error {error:.2g}"
        met = solution.converged and error <= tolerance
        report(f"solve to {tolerance} within {budget:.0g}", figure, "converged", met)


def one_planted(seed: int, budget: float) -> tuple[float, float, bool]:
    """The error claimed, the true one, and whether it converged. Every 80 seeds try each form."""
    size, kind, players = 1 + seed % 8, NOISES[seed % 5], 1 + seed // 40 % 2
    game = planted(seed, size, kind, players)
    solution = jaxeis.solve(jax.random.key(seed), game, budget=budget)
    claimed, true = float(solution.error), true_error(game, solution.value)
    figure = f"claims {claimed:.2g} for {true:.2g}; {solution.message}"
    report(f"game {seed} ({size} features, {kind}, {players}, γ {game.discount})", figure)
    jax.clear_caches()
    return claimed, true, bool(solution.converged)


def honesty(quick: bool) -> None:
    seeds, budget = (range(2), 2e6) if quick else (range(1000, 1208), 2e7)
    with fresh_processes(2) as pool:
        claimed, true, converged = np.transpose(
            list(pool.map(one_planted, seeds, [budget] * len(seeds)))
        )
    covered, worst = np.mean(claimed >= true), (true * converged).max() / 0.01
    report("error covers the truth", f"{covered:.1%} of {len(seeds)}", "99%", covered >= 0.99)
    report("error over the truth", f"{np.quantile(claimed / true, [0, 0.5, 0.9]).round(2)}")
    figure = f"{worst:.2f} of the tolerance, in {converged.sum():.0f} runs"
    report("the worst converged run", figure, "2", worst < 2)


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


def classics(quick: bool) -> None:
    problems = [("American put", american_put(), (0, 36.0), 4.478)]
    if "FrozenLake-misc" in gymnax.registered_envs:
        lake = jaxeis.from_gymnax(*gymnax.make("FrozenLake-misc"))
        problems.append(("FrozenLake", lake, lake.initial_state(KEY), 0.542))
    for name, game, state, right in problems:
        run = functools.partial(jaxeis.solve, KEY, game, budget=1e7 if quick else 1e8)
        seconds, solution = once(run)
        value = float(solution.value(state))
        figure = f"{value:.4f} ± {solution.error:.2g} in {seconds:.1f} s; {solution.message}"
        report(name, figure, str(right), solution.converged and abs(value - right) < 0.002)


PARTS = [cost, honesty, known, classics]
