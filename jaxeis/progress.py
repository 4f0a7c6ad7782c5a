"""Progress bars."""

import functools
from typing import Any

from tqdm import tqdm

# It shows on a terminal only, and only once a run has lasted.
_bar = functools.partial(tqdm, disable=None, delay=2, leave=False)


def progress(total: float | None, unit: str) -> Any:
    """A bar to update by hand."""
    return _bar(total=total, unit=f" {unit}")


def counted(steps: int, unit: str) -> Any:
    """`range(steps)` with a bar, for a loop that expects to stop early."""
    return _bar(iter(range(steps)), unit=f" {unit}")
