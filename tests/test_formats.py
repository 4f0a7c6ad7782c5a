"""What earlier releases saved still opens, answers as it did, and resumes. See `saved.py`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxeis

from . import saved

FOLDER = Path(__file__).parent / "format-1"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())
QUICK = {"grid", "grid-with-tails", "table", "enumerated", "function-fields", "eis-run"}

pytestmark = pytest.mark.usefixtures("foreign")


def mostly_slow(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", mostly_slow(saved.KINDS))
def test_a_saved_thing_answers_as_it_did(name, tmp_path):
    kind = saved.KINDS[name]
    game = kind.game()
    thing = jaxeis.load(FOLDER / name, *kind.parts(game))
    jaxeis.save(tmp_path / "again", thing)
    for opened in thing, jaxeis.load(tmp_path / "again", *kind.parts(game)):
        for now, then in zip(kind.ask(opened, game), ANSWERS[name], strict=True):
            np.testing.assert_allclose(np.asarray(now, float), then, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", mostly_slow(saved.RUNS))
def test_a_run_resumes(name, tmp_path):
    folder = Path(shutil.copytree(FOLDER / name, tmp_path / name))
    (before,) = folder.iterdir()
    history = jaxeis.load(before)["history"]
    found = saved.RUNS[name](jaxeis.Checkpoint(folder, every=1))
    assert min(path.name for path in folder.iterdir()) >= before.name  # it did not start afresh
    for figure, rows in history.items():
        np.testing.assert_array_equal(found.history[figure][: len(rows)], rows)
        assert len(found.history[figure]) > len(rows)
    # A tree's last targets are now its mean return.
    leeway = 0.2 if name in ("tree-run", "puct-run") else 0.02
    np.testing.assert_allclose(saved.outcome(found)[0], ANSWERS[name][0], atol=leeway)
