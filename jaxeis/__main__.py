"""`python -m jaxeis`: solve a game, print the error and the cost, and draw the result."""

import argparse
import importlib.util
import pkgutil
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import plot
from .core import Game, Solution
from .discretize import discretize
from .eis import EIS
from .explore import UniformStates
from .functions import Value
from .games import BUNDLED, CaseStudy
from .regress import Grid
from .search import SparseSampling
from .seeds import nth_key
from .solve import solve

PAPER = EIS(
    SparseSampling(2, 30, independent=True), Grid(24, interpolate=False), UniformStates(4096)
)
PAPER_ITERATIONS = 15


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m jaxeis", description="Solve a game and draw the result.", epilog=main.__doc__
    )
    add = parser.add_argument
    add("game", nargs="?", default="case-study", help=f"{', '.join(BUNDLED)}, or module:Class")
    add("--tolerance", type=float, default=0.01, help="the value's sup-norm error (default 0.01)")
    add("--budget", type=float, default=1e8, help="simulator calls, at most (default 1e8)")
    add("--seed", type=int, default=0)
    add("--paper", action="store_true", help="run the EIS paper's own recipe instead of solve")
    add("--output", type=Path, help="the picture's file (default: a new one, named after the game)")
    return parser


def _game(name: str) -> Game:
    if name in BUNDLED:
        return BUNDLED[name]()
    if ":" not in name:
        raise ValueError(
            f"Unknown game {name!r}; choose {', '.join(BUNDLED)}, or give module:Class."
        )
    found = pkgutil.resolve_name(name)
    game = found() if callable(found) else found
    if not isinstance(game, Game):
        raise TypeError(f"{name} is not a jaxeis.Game.")
    return game


def _unused(stem: str) -> Path:
    names = (Path(f"{stem}{f'-{n}' if n > 1 else ''}.png") for n in range(1, 10**6))
    return next(path for path in names if not path.exists())


def _paper(key: jax.Array, game: Game) -> Solution:
    state, values, rows = PAPER.init(key, game), [], []
    for iteration in range(PAPER_ITERATIONS):
        state, info = PAPER.step(nth_key(key, iteration), game, state)
        values.append(Value(game, state.model))
        rows.append(info)
    solution = PAPER.solution(nth_key(key, PAPER_ITERATIONS), game, state)
    history: dict[str, Any] = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    message = f"ran the paper's {PAPER_ITERATIONS} iterations"
    return solution.replace(history=history | {"value": tuple(values)}, message=message)


def _judge(key: jax.Array, game: Game, solution: Solution, step: str) -> Any:
    """Compare with value iteration on the paper's 1,500 states a player, and draw Figure 1."""
    finite = discretize(key, game, cells=1499, width=512)
    states = np.sort(finite.states)
    optimal = np.asarray(finite.value()(states))
    values = [np.asarray(value(states)) for value in solution.history["value"]]
    print(f"true error   {abs(values[-1] - optimal).max():.2g}, against value iteration")
    return lambda: plot.convergence(states, optimal, values, step)


def main(arguments: list[str] | None = None) -> int:
    """Exit status: 0 if it reached the tolerance or ran `--paper`, 1 if not, 2 for bad input."""
    parser = _parser()
    options = parser.parse_args(arguments)
    output = options.output or _unused(options.game.rpartition(":")[2])
    key, start = jax.random.key(options.seed), time.perf_counter()
    try:
        if not output.parent.is_dir():
            raise ValueError(f"The folder {output.parent} does not exist.")
        game = _game(options.game)
        if options.paper:
            solution = _paper(key, game)
        else:
            solution = solve(key, game, options.tolerance, budget=options.budget)
    except (ValueError, TypeError, ImportError, AttributeError, NotImplementedError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"{options.game}: {solution.message}")
    print(f"error        {solution.error:.2g}")
    print(f"transitions  {int(solution.transitions):,}")
    print(f"seconds      {time.perf_counter() - start:.1f}, with compilation")
    draw = lambda: plot.overview(solution)  # noqa: E731
    if isinstance(game, CaseStudy):
        draw = _judge(nth_key(key, 100), game, solution, "iteration" if options.paper else "stage")
    if importlib.util.find_spec("matplotlib"):
        draw().savefig(output, dpi=130)
        print(f"picture      {output}")
    else:
        print("picture      none; install matplotlib for one")
    return int(not (solution.converged or options.paper))


if __name__ == "__main__":
    sys.exit(main())
