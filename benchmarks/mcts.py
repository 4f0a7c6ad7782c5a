"""Tree search beside mctx, with the same rule, network and positions."""

import jax
import jax.numpy as jnp
import mctx
import numpy as np
from scipy.special import ndtri

import jaxeis
from tests import oracles

from .boards import SEARCHES, Board
from .harness import KEY, interval, once, race, report, scaled


def _compare(board, label, rule, roots, simulations, target):
    states = board.positions(roots)
    built = [
        once(lambda f=f: f(rule, simulations).lower(states).compile())
        for f in (board.ours, board.theirs)
    ]
    ours, theirs = race(
        *(lambda run=run: run(states) for _, run in built),
        repeats=2 if roots * simulations > 10**4 else 7,
    )
    memory = " against ".join(
        f"{run.memory_analysis().temp_size_in_bytes / 1e6:.1f}" for _, run in built
    )
    ratio, rate = theirs.warm / ours.warm, roots * simulations / ours.warm / 1e3
    figure = (
        f"{rate:.0f} k/s, {ratio:.1f}x; "
        f"compiles in {built[0][0]:.1f} s against {built[1][0]:.1f}; {memory} MB"
    )
    report(f"{label}, {rule}, {roots} x {simulations}", figure, f"{target}x", ratio >= target)


def speed(quick: bool) -> None:
    board = Board("connect_four")
    cases = (
        [(8, 8, 1)]
        if quick
        else [(scaled(256), 32, 3), (scaled(256), 128, 8), (scaled(64), 512, 20), (1, 128, 1)]
    )
    for rule in SEARCHES:
        for case in cases:
            _compare(board, "Connect Four", rule, *case)
        states, sizes = board.positions(64), (8, 16) if quick else (64, 2048)
        small, large = race(
            *(lambda run=board.ours(rule, n), s=states: run(s) for n in sizes), repeats=2
        )
        growth = large.warm / sizes[1] / (small.warm / sizes[0])
        report(
            f"{rule}, a simulation at {sizes[1]} against {sizes[0]}",
            f"{growth:.2f}x",
            "2x",
            growth <= 2,
        )


def large(quick: bool) -> None:
    cases = [
        ("othello", "linear", 200, 4),
        ("go_9x9", "linear", 200, 4),
        ("connect_four", "convolutional", 128, 2),
    ]
    for name, evaluator, simulations, target in cases[2 * quick :]:
        for rule in SEARCHES:
            _compare(
                Board(name, evaluator),
                f"{name}, {evaluator}",
                rule,
                scaled(64),
                4 if quick else simulations,
                target,
            )


def strength(quick: bool) -> None:
    """The share of optimal moves, with no knowledge at the leaves."""
    for name, moves, depth in [
        ("tic_tac_toe", np.arange(512) % 7, 0),
        ("connect_four", np.full(8192, 36), 6),
    ][: 2 - quick]:
        board = Board(name, "none")
        states = board.positions(len(moves), moves)
        if depth:  # six empty squares, so the search is exhaustive
            states = _endgames(board, 36)
            q = jaxeis.SparseSampling(depth)(KEY, board.game, None, states)
        else:
            q = jaxeis.SparseSampling(1)(
                KEY, board.game, jaxeis.value_iteration(board.game).value, states
            )
        for rule, simulations in [
            (rule, n) for rule in SEARCHES for n in ([8] if quick else [16, 64])
        ]:
            actions = (
                board.ours(rule, simulations)(states).action,
                board.theirs(rule, simulations)(states)[0],
            )
            ours, theirs = (
                float((jnp.take_along_axis(q.q, a[:, None], 1)[:, 0] == q.value).mean())
                for a in actions
            )
            report(
                f"optimal moves, {name}, {rule}, {simulations}",
                f"{ours:.1%} against {theirs:.1%}",
                "as many",
                ours >= theirs,
            )


def _endgames(board, moves):
    """Positions after random moves that avoid ending the game."""

    def move(state, key):
        every = jax.vmap(board.env.step, (None, 0))(state, jnp.arange(7))
        action = jax.random.categorical(key, jnp.where(every.terminated, -1e9, 0.0))
        return jax.tree.map(lambda x: x[action], every), None

    def episode(key):
        return jax.lax.scan(move, board.env.init(key), jax.random.split(key, moves))[0]

    states = jax.jit(jax.vmap(episode))(jax.random.split(KEY, 512))
    return jax.tree.map(lambda x: x[~states.terminated], states)


def match(quick: bool) -> None:
    """Connect Four against mctx at equal simulations, from four random moves, with each colour."""
    board = Board("connect_four", "open lines")
    starts = board.positions(4 if quick else 1024)
    for rule in SEARCHES:
        for simulations in [4] if quick else [64, 128]:
            ours, theirs = board.ours(rule, simulations), board.theirs(rule, simulations)
            points = board.points(
                lambda s, f=ours: f(s).action, lambda s, f=theirs: f(s)[0], starts
            )
            figure = f"{interval(100 * points)}% of the points"
            report(f"Connect Four, {rule}, {simulations}", figure, "50%", points.mean() >= 0.5)


def stochastic(quick: bool) -> None:
    """Root error on the case study with exact leaves, against mctx with the noise in 16 bins."""
    from .baselines import leaf

    game, states, bins = jaxeis.games.CaseStudy(), jnp.asarray(oracles.CASE_STATES[::6], float), 16
    noises = jnp.asarray(ndtri((np.arange(bins) + 0.5) / bins), float)

    def decide(_params, _key, action, state):
        reward, sign = game.step(state, action, 0.0)[1], jnp.sign(state)
        output = mctx.DecisionRecurrentFnOutput(
            chance_logits=jnp.zeros((len(state), bins)),
            afterstate_value=sign * (reward + 0.8 * leaf(game.step(state, action, 0.0)[0])),
        )
        return output, (state, action)

    def chance(_params, _key, outcome, embedding):
        after, reward = game.step(*embedding, noises[outcome])
        sign, flat = jnp.sign(embedding[0]), jnp.zeros((len(after), 5))
        output = mctx.ChanceRecurrentFnOutput(
            action_logits=flat,
            value=-sign * leaf(after),
            reward=sign * reward,
            discount=-0.8 * sign**2,
        )
        return output, after

    @jax.jit
    def theirs(states):
        root = mctx.RootFnOutput(
            prior_logits=jnp.zeros((len(states), 5)),
            value=jnp.sign(states) * leaf(states),
            embedding=states,
        )
        found = mctx.stochastic_muzero_policy(
            None, KEY, root, decide, chance, 8 if quick else 256, dirichlet_fraction=0.0
        )
        summary = found.search_tree.summary()
        best = jnp.take_along_axis(summary.qvalues, summary.visit_counts.argmax(1)[:, None], 1)[
            :, 0
        ]
        return jnp.sign(states) * jnp.stack([summary.value, best])

    def error(values):
        return float(np.sqrt(np.mean((values - oracles.case_study()(states)) ** 2, -1)).min())

    (peer,) = race(lambda: theirs(states), repeats=2)
    for rule, search in SEARCHES.items():
        for simulations in [8] if quick else [512, 256, 128]:  # the most that take no longer
            (ours,) = race(
                lambda s=search(simulations, exact_leaves=True): s(KEY, game, leaf, states).value,
                repeats=2,
            )
            if ours.warm <= peer.warm:
                break
        figure = (
            f"{error(ours.result):.3f} in {ours.warm:.2f} s, "
            f"against {error(peer.result):.3f} in {peer.warm:.2f} s"
        )
        report(
            f"case study RMSE, {rule}, exact_leaves",
            figure,
            "half",
            error(ours.result) <= error(peer.result) / 2 and ours.warm <= peer.warm,
        )
        mean_return = search(simulations)(KEY, game, leaf, states).value
        report(f"case study RMSE, {rule}, the mean return", f"{error(mean_return):.3f}")


PARTS = [speed, large, strength, match, stochastic]
