"""Inputs that nothing was tuned to, through each interface, beside a nested vmap with keys."""

import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp

import jaxeis

from .harness import KEY, once, race, report, scaled


class Walk(jaxeis.Game):
    num_actions: int = 5
    size: int = 1
    keyed: bool = False
    discount: float = 0.9
    noise = property(lambda self: jaxeis.Key() if self.keyed else jaxeis.Normal(self.size))

    def step(self, state, action, noise):
        noise = jax.random.normal(noise, (self.size,)) if self.keyed else noise
        x = 0.9 * state["x"] + 0.1 * noise + action / self.num_actions
        return {"x": x, "time": state["time"] + 1}, -(x**2).sum()

    def sample_state(self, key):
        return {"x": jax.random.normal(key, (self.size,)), "time": 0}


def _nested(game, value, depth, width):
    game = game.replace(keyed=True)

    def search(key, state, depth):
        def child(key, action):
            now, later = jax.random.split(key)
            after, reward = game.step(state, action, now)
            return reward + 0.9 * (search(later, after, depth - 1) if depth > 1 else value(after))

        keys = jax.random.split(key, (game.num_actions, width))
        return (
            jax.vmap(jax.vmap(child, (0, None)))(keys, jnp.arange(game.num_actions)).mean(1).max()
        )

    return jax.jit(
        lambda s: jax.vmap(search, (0, 0, None))(jax.random.split(KEY, len(s["time"])), s, depth)
    )


def _cheap(state):
    return -(state["x"] ** 2).sum()


def inputs(quick: bool) -> None:
    first, second = jax.random.normal(KEY, (4, 64)), jax.random.normal(KEY, (64, 64))
    cases = {
        "2 actions": (Walk(2), _cheap, 3, 256),
        "200 actions": (Walk(200), _cheap, 1, 1024),
        "1 root": (Walk(), _cheap, 2, 1),
        "100,000 roots": (Walk(), _cheap, 1, 100_000),
        "a key for noise": (Walk(keyed=True), _cheap, 2, 256),
        "16-dimensional noise": (Walk(size=16), _cheap, 2, 64),
        "network leaves": (
            Walk(size=4),
            lambda s: jnp.tanh(jnp.tanh(s["x"] @ first) @ second).sum(),
            2,
            64,
        ),
    }
    for name, (game, value, depth, roots) in list(cases.items())[2 * quick : 3 if quick else None]:
        states, search = (
            jaxeis.rules.sample(KEY, game, scaled(roots) if roots > 1 else 1),
            jaxeis.SparseSampling(depth, 16),
        )
        jitted, peer = (
            jax.jit(lambda s, f=search, g=game, v=value: f(KEY, g, v, s).value),
            _nested(game, value, depth, 16),
        )
        ours, theirs = race(
            lambda f=jitted, s=states: f(s), lambda f=peer, s=states: f(s), repeats=3, rest=0.2
        )
        rate = search.cost(game, len(states["time"])).transitions / ours.warm / 1e6
        report(
            name,
            f"{rate:.0f} M/s, {theirs.warm / ours.warm:.1f}x; "
            f"first call {ours.first:.1f} s against {theirs.first:.1f}",
        )


def interfaces(quick: bool) -> None:
    game = jaxeis.games.CaseStudy()
    value, states = jaxeis.solve(KEY, game).value, jnp.linspace(0.1, 1.1, 64)
    for search in [jaxeis.SparseSampling(2, 8), jaxeis.GumbelMCTS(64)][: 2 - quick]:
        jitted = jax.jit(lambda v, s, f=search: f(KEY, game, v, s).value)
        mapped = jax.jit(jax.vmap(lambda v, s, f=search: f(KEY, game, v, s).value, (None, 0)))
        runs = {
            "jit": lambda f=jitted: f(value, states),
            "vmap": lambda f=mapped: f(value, states),
            "eager": lambda f=search: f(KEY, game, value, states),
            "eager with a plain function": lambda f=search: f(KEY, game, jnp.square, states),
        }
        timings = zip(runs, race(*runs.values(), repeats=21), strict=True)
        report(
            f"{type(search).__name__}, 64 roots",
            "; ".join(f"{name} {t.warm * 1e3:.2f} ms" for name, t in timings),
        )
    code = "import time, jax; t = time.time(); import jaxeis; print(time.time() - t)"
    report(
        "import, after jax", f"{float(subprocess.check_output([sys.executable, '-c', code])):.2f} s"
    )
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxeis", "--output", f"{folder}/picture.png"]
        report("python -m jaxeis", f"{once(lambda: subprocess.check_output(command))[0]:.0f} s")


PARTS = [inputs, interfaces]
