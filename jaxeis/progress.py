"""Progress bars."""

from typing import Any

from tqdm import tqdm


def progress(total: float | None, unit: str) -> Any:
    """A bar that shows on a terminal only, and only once a run has lasted."""
    return tqdm(total=total, unit=f" {unit}", disable=None, delay=2, leave=False)


def counted(steps: int, unit: str) -> Any:
    """`range(steps)` with such a bar, for a loop that expects to stop early."""
    return tqdm(iter(range(steps)), unit=f" {unit}", disable=None, delay=2, leave=False)
