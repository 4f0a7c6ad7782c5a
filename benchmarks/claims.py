"""The EIS paper's claims, measured. Pictures go to build/."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri, rel_entr, softmax

import jaxeis
from jaxeis import EIS, Grid, SparseSampling, UniformStates
from jaxeis.functions import Policy, Value
from tests import oracles

from .harness import KEY, report


def _iterates(eis, game, iterations):
    state = eis.init(KEY, game)
    for key in jax.random.split(KEY, iterations):
        state, info = eis.step(key, game, state)
        yield state.model, float(info["transitions"])


def geometric(quick: bool) -> None:
    """Theorem 2: the value's error and the policy's KL divergence fall geometrically.

    The noise is low, as at the paper's level the policy hardly depends on the value.
    """
    game, states, moves = (
        jaxeis.games.CaseStudy(std=0.3),
        oracles.CASE_STATES,
        0.1 * np.arange(1, 6),
    )
    optimal, low = oracles.case_study(0.8, 0.3), np.where(states > 0, -1.1, 0.1)[:, None, None]
    noise = 0.3 * ndtri((np.arange(2000) + 0.5) / 2000)
    q = (
        0.8
        * optimal(np.clip((moves - abs(states)[:, None])[..., None] + noise, low, low + 1)).mean(2)
        - moves
    )
    best = softmax(np.sign(states)[:, None] * q / 0.1, 1)
    eis = EIS(SparseSampling(1, 128), Grid(128), UniformStates(256 if quick else 16384))
    rows = [
        (
            oracles.case_error(Value(game, model), 0.8, 0.3),
            rel_entr(Policy(game, model)(states), best).sum(1).max(),
        )
        for model, _ in _iterates(eis, game, 30)
    ]
    figure = Figure((5, 3.4), layout="constrained")
    axis = figure.subplots()
    for name, y, span in zip(
        ("value, sup error", "policy, largest KL"), np.transpose(rows), (15, 3), strict=True
    ):
        axis.semilogy(np.arange(1, 31), y, "o-", markersize=3, label=name)
        report(
            name,
            f"falls by {(y[span] / y[0]) ** (1 / span):.2f} an iteration at first, to {y[-1]:.2g}",
        )
    axis.set(xlabel="iteration")
    axis.legend()
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/geometric.png", dpi=110)


class Cube(jaxeis.Game):
    """Noisy rewards on the unit cube, built from V* = mean |sin 3(x - 0.4)|, with kinks."""

    dimensions: int
    discount: float = 0.5
    num_actions = 2
    noise = jaxeis.Key()

    def optimal(self, x):
        return abs(jnp.sin(3 * (x - 0.4))).mean(-1)

    def step(self, state, action, key):
        after = jnp.where(action == 0, 1 - state, state**2)
        reward = self.optimal(state) - self.discount * self.optimal(after) - 0.3 * action
        return after, reward + 0.3 * jax.random.normal(key)

    def sample_state(self, key):
        return jax.random.uniform(key, (self.dimensions,))


def exponents(quick: bool) -> None:
    """The slope of log transitions against log 1/error."""
    for dimensions in (1, 2, 3)[: 1 if quick else 3]:
        game, points = Cube(dimensions), np.random.default_rng(0).random((4096, dimensions))

        def error(value, game=game, points=points):
            return float(abs(value(points) - game.optimal(points)).max())

        paper = []
        for cells in [(4, 8, 16, 32), (3, 6, 12, 20), (2, 4, 7, 11)][dimensions - 1][
            : 2 if quick else 4
        ]:
            # Appendix I: with h = 1 / cells, both K and the simulations grow as 1 / h².
            search, explorer = (
                SparseSampling(1, cells**2 // 2, independent=True),
                UniformStates(cells ** (dimensions + 2)),
            )
            *_, (model, spent) = _iterates(
                EIS(search, Grid(cells, (0, 1), False), explorer), game, 3 + cells.bit_length()
            )
            paper.append((error(Value(game, model)), spent))
        history = jaxeis.solve(KEY, game, 1e-6, budget=2e6 if quick else 6e8).history
        ours = list(zip(map(error, history["value"]), history["transitions"], strict=True))[-3:]
        slopes = [-np.polyfit(*np.log(np.array(rows, float)).T, 1)[0] for rows in (paper, ours)]
        report(
            f"exponent, d = {dimensions}",
            "the paper's instance {:.1f}; solve {:.1f}".format(*slopes)
            + f"; theory {dimensions + 4} and {dimensions + 2}",
        )


PARTS = [geometric, exponents]
