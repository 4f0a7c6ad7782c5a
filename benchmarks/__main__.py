"""Run the benchmarks, each in a process of its own, so that first calls are really first."""

import argparse
import importlib
import subprocess
import sys

NAMES = [
    "search",
    "solve",
    "exact",
    "mcts",
    "regress",
    "control",
    "selfplay",
    "vaml",
    "scale",
    "sweep",
    "claims",
]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("name", nargs="?", help=f"{', '.join(NAMES)}; or name.part (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, as a smoke test")
    options = parser.parse_args()
    if options.name is None:
        commands = [[sys.executable, "-m", "benchmarks", name, *sys.argv[1:]] for name in NAMES]
        return max(subprocess.run(command).returncode != 0 for command in commands)
    name, _, part = options.name.partition(".")
    if name not in NAMES:
        parser.error(f"choose from {', '.join(NAMES)}")
    from .harness import machine

    print(f"\n## {name}: {machine()}", flush=True)
    parts = importlib.import_module(f"benchmarks.{name}").PARTS
    if part and part not in [run.__name__ for run in parts]:
        parser.error(f"{name} has the parts {', '.join(run.__name__ for run in parts)}")
    for run in parts:
        if part in ("", run.__name__):
            run(options.quick)
    return 0


if __name__ == "__main__":
    sys.exit(main())
