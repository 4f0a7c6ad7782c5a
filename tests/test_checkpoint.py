import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxeis
from jaxeis import Checkpoint, CheckpointError, games, load, refine, save

from . import oracles, worker
from .small import Drift
from .test_regress import POINTS, Plane, fit, own_network
from .test_solve import Wide

FIXTURE = Path(__file__).parent / "format-1" / "first"


def test_format_1_opens():
    solution = load(FIXTURE, games.CaseStudy(discount=0.1))
    assert solution.value.game.discount == 0.8 and solution.converged
    assert oracles.case_error(solution.value) <= solution.error <= 0.1
    assert solution.message == "reached the tolerance" and solution.action(0.3) == 0


def test_solutions_models_and_states_come_back_whole(key, tmp_path):
    table, pig, case = games.garnet(states=5), games.Pig(2, (0, 1)), games.CaseStudy()
    data = jaxeis.Transitions([0, 1], [0, 1], [1, 2], [1, 0])
    state = worker.loop().init(key, games.CaseStudy())
    things = [
        (jaxeis.value_iteration(table), [table]),
        (jaxeis.value_iteration(pig), [pig]),
        (jaxeis.LowRankModel(2).init(key, table, jaxeis.data.cleaned(table, data)), [table]),
        ({"state": state, "key": key, "text": "=1+1 </b>", "empty": np.zeros(0)}, []),
        (jaxeis.EIS(regressor=jaxeis.Neural(hidden=(4,), steps=1)).run(key, case, 1), [case]),
    ]
    for index, (thing, parts) in enumerate(things):
        save(tmp_path / str(index), thing)
        back = load(tmp_path / str(index), *parts)
        assert jax.tree.structure(back) == jax.tree.structure(thing)
        for a, b in zip(jax.tree.leaves(back), jax.tree.leaves(thing), strict=True):
            assert np.all(a == b) and np.shape(a) == np.shape(b)


def test_your_own_network_is_loaded_with_its_regressor(tmp_path):
    regressor = own_network(steps=2)
    value, _ = fit(regressor, POINTS, POINTS[:, 0])
    save(tmp_path / "value", value)
    back = load(tmp_path / "value", Plane(), regressor)
    np.testing.assert_array_equal(back(POINTS), value(POINTS))


def test_bad_folders_give_clear_errors_and_are_left_alone(tmp_path):
    path = Path(shutil.copytree(FIXTURE, tmp_path / "saved"))
    with pytest.raises(CheckpointError, match="matching CaseStudy"):
        load(path, games.Replacement())
    with pytest.raises(FileExistsError):
        save(path, 1)
    index = json.loads((path / "jaxeis.json").read_text())
    for changed, words in (
        (index | {"format": 3}, "newer"),
        (index | {"tree": 1}, "checksum"),
        ([], "damaged"),
    ):
        (path / "jaxeis.json").write_text(json.dumps(changed))
        with pytest.raises(CheckpointError, match=words):
            load(path, games.CaseStudy())
    (path / "jaxeis.json").write_text(json.dumps(index))
    for file in (path / "arrays").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:9])
    with pytest.raises(CheckpointError, match="damaged"):
        load(path, games.CaseStudy())


def test_ctrl_c_keeps_the_work_and_the_run_resumes(tmp_path, monkeypatch):
    checkpoint, step, calls = Checkpoint(tmp_path, every=100), jaxeis.EIS.step, []

    def interrupting(*arguments):
        calls.append(1)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(jaxeis.EIS, "step", interrupting)
    partial = worker.run(checkpoint)
    assert partial.message == "interrupted" and len(partial.history["change"]) == 7
    resumed = worker.run(checkpoint)
    assert len(calls) == worker.ITERATIONS + 1
    chex.assert_trees_all_equal(resumed, worker.run())
    saves = sorted(tmp_path.iterdir())
    with pytest.raises(CheckpointError, match="another key, game or settings"):
        worker.loop().run(jax.random.key(0), games.CaseStudy(0.5), 50, checkpoint=checkpoint)
    (saves[-1] / "jaxeis.json").write_text("{")
    with pytest.raises(CheckpointError, match="damaged"):
        worker.run(checkpoint)
    assert sorted(tmp_path.iterdir()) == saves


@pytest.mark.slow
def test_itervaml_and_solve_resume(key, tmp_path):
    loop = jaxeis.IterVAML(jaxeis.LowRankModel(2, steps=2), explorer=jaxeis.UniformStates(64))
    game = games.garnet(states=5)
    loop.run(key, game, 2, checkpoint=Checkpoint(tmp_path / "vaml"))
    resumed = loop.run(key, game, 4, checkpoint=Checkpoint(tmp_path / "vaml"))
    chex.assert_trees_all_equal(resumed, loop.run(key, game, 4))
    save(tmp_path / "solution", resumed)
    chex.assert_trees_all_equal(load(tmp_path / "solution", game), resumed)

    checkpoint = Checkpoint(tmp_path / "solve", every=1)
    whole = jaxeis.solve(key, Wide(), 1e-6, budget=6e5, checkpoint=checkpoint)
    shutil.rmtree(max((tmp_path / "solve").iterdir()))
    chex.assert_trees_all_equal(
        jaxeis.solve(key, Wide(), 1e-6, budget=6e5, checkpoint=checkpoint), whole
    )


def start(folder, *arguments):
    command = [sys.executable, "-m", "tests.worker", str(folder), *map(str, arguments)]
    return subprocess.Popen(command, cwd=FIXTURE.parents[2], stdout=subprocess.PIPE, text=True)


def kill_during_writes(processes, folder, delay):
    """Kill them `delay` seconds after a new save appears."""
    before, deadline = set(folder.glob("iteration-*")), time.monotonic() + 120
    try:
        while set(folder.glob("iteration-*")) == before:
            assert time.monotonic() < deadline and processes[0].poll() is None
            time.sleep(0.005)
        time.sleep(delay)
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_killed_run_resumes_to_the_same_result(tmp_path, seed):
    kill_during_writes([start(tmp_path)], tmp_path, np.random.default_rng(seed).uniform(0, 0.5))
    assert not (tmp_path / f"iteration-{worker.ITERATIONS:09d}").exists()
    chex.assert_trees_all_equal(worker.run(Checkpoint(tmp_path, every=100)), worker.run())
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_two_processes_resume_after_a_kill(tmp_path):
    def pair():
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        return [start(tmp_path, port, rank) for rank in (0, 1)]

    kill_during_writes(pair(), tmp_path, 0.1)
    processes = pair()
    try:
        results = [json.loads(p.communicate(timeout=120)[0].splitlines()[-1]) for p in processes]
    finally:
        for process in processes:
            process.kill()
    np.testing.assert_allclose(results, [worker.run().value([0.3, -0.7])] * 2, atol=1e-3)


@pytest.mark.parametrize("name", ["run[1]", "a*?b", "back\\slash"])
def test_a_path_is_not_a_pattern(tmp_path, name):
    save(tmp_path / name / name, np.arange(3))
    assert load(tmp_path / name / name).tolist() == [0, 1, 2]


def test_format_1_opens_though_its_path_had_brackets():
    assert load(FIXTURE.with_name("brackets")).tolist() == [0, 1, 2]


def test_a_full_disk_is_an_os_error_and_leaves_nothing(tmp_path):
    code = f"""
import resource, signal, numpy, jaxeis
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    jaxeis.save({str(tmp_path / "saved")!r}, numpy.random.default_rng(0).random(10**5))
except OSError as error:
    print(error)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "is the disk full?" in run.stdout and not list(tmp_path.iterdir())


def test_a_run_does_not_resume_in_another_environment(key, tmp_path):
    class Environment:
        def __init__(self, pay):
            self.pay = pay

    class Held(Drift):
        env: Environment = None

        def step(self, state, action, noise):
            return state, self.env.pay * (state > 0.99999)

    loop, checkpoint = worker.loop(), Checkpoint(tmp_path)
    loop.run(key, Held(env=Environment(1.0)), 1, checkpoint=checkpoint)
    assert loop.run(key, Held(env=Environment(1.0)), 2, checkpoint=checkpoint).message.startswith(
        "ran 2"
    )
    with pytest.raises(CheckpointError, match="another key, game or settings"):
        loop.run(key, Held(env=Environment(2.0)), 3, checkpoint=checkpoint)


def interrupt_call(monkeypatch, module, name, number):
    """Make that call of a function raise KeyboardInterrupt; returns the list of its calls."""
    function, calls = getattr(module, name), []

    def counted(*arguments, **options):
        calls.append(1)
        if len(calls) == number:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, counted)
    return calls


def test_a_grid_survives_ctrl_c_and_resumes(key, tmp_path, monkeypatch):
    def run(checkpoint=None, game=games.CaseStudy()):
        return jaxeis.solve(key, game, 0.001, budget=5e6, checkpoint=checkpoint)

    whole, calls = run(), interrupt_call(monkeypatch, refine, "simulate", 2)
    partial = run(Checkpoint(tmp_path))
    assert partial.message == "interrupted" and oracles.case_error(partial.value) <= partial.error
    chex.assert_trees_all_equal(run(Checkpoint(tmp_path)), whole)
    assert len(calls) == len(whole.history["error"]) + 1
    with pytest.raises(CheckpointError, match="another key, game or settings"):
        run(Checkpoint(tmp_path), games.CaseStudy(0.5))


def test_an_exact_solution_survives_ctrl_c_and_resumes(key, tmp_path, monkeypatch):
    game, checkpoint = games.Pig(2, (0, 1)), Checkpoint(tmp_path)
    calls = interrupt_call(monkeypatch, sys.modules["jaxeis.solve"], "finite_form", 1)
    nothing = jaxeis.solve(key, game, checkpoint=checkpoint)
    assert (nothing.message, nothing.error) == ("interrupted", np.inf)
    for _ in range(2):
        solution = jaxeis.solve(key, game, checkpoint=checkpoint)
        assert (
            solution.value(game.initial_state(key)) == pytest.approx(4 / 7) and solution.converged
        )
    assert len(calls) == 2
