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
    values, counts = saved.outcome(saved.RUNS[name](jaxeis.Checkpoint(folder, every=1)))
    done = int(before.name.rpartition("-")[2])
    assert min(path.name for path in folder.iterdir()) >= before.name  # it did not start afresh
    np.testing.assert_array_equal(counts[:done], ANSWERS[name][1][:done])
    np.testing.assert_allclose(values, ANSWERS[name][0], atol=0.02)
