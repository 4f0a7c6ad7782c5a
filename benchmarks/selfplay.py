"""Neural self-play: tic-tac-toe's exploitability, and Connect Four against AlphaZero on mctx."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pgx
from flax import nnx

import jaxeis

from .boards import Board, guide, mctx_search
from .harness import KEY, fresh_processes, once, report


def tic_tac_toe(quick: bool) -> None:
    game = jaxeis.games.TicTacToe()
    explorer = jaxeis.EpsilonGreedyPlay(1024, stride=3, epsilon=0.8)
    eis = jaxeis.EIS(
        jaxeis.SparseSampling(2), jaxeis.Neural(hidden=(128, 128), steps=64), explorer, replay=4
    )
    runs = [
        once(lambda k=k: eis.run(k, game, 1 if quick else 200))
        for k in jax.random.split(KEY, 1 if quick else 5)
    ]
    gaps = [jaxeis.exploitability(KEY, game, solution.action).mean for _, solution in runs]
    report(
        "tic-tac-toe, exploitability of the network's best moves",
        f"{gaps}, {runs[-1][0]:.0f} s each",
        "0",
        max(gaps) < 1e-5,
    )


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second, self.last = (
            nnx.Linear(m, n, rngs=rngs) for m, n in ((84, 256), (256, 128), (128, 8))
        )

    def __call__(self, x):
        output = self.last(jax.nn.relu(self.second(jax.nn.relu(self.first(x)))))
        return output[0], output[1:]


_NETWORK = jaxeis.Neural(Network()).network


def _for(seconds, step, state):
    """Train until the deadline, compilation included. `step` may fade its learning rate."""
    deadline, iteration = time.monotonic() + seconds, 0
    while (left := deadline - time.monotonic()) > 0:
        fade = min(1.0, 2 * left / seconds)
        state = jax.block_until_ready(step(jax.random.key(iteration), state, fade))
        iteration += 1
    return state


def _connect_four_loop(fade=1.0):
    regressor = jaxeis.Neural(_NETWORK, steps=32, batch_size=256, learning_rate=2e-3 * fade)
    explorer = jaxeis.BoltzmannPlay(2048, stride=2, temperature=1.5)
    return jaxeis.EIS(jaxeis.GumbelMCTS(24), regressor, explorer, replay=32)


def _eis(seconds):
    game = jaxeis.from_pgx(pgx.make("connect_four"))

    def step(key, state, fade):
        return _connect_four_loop(fade).step(key, game, state)[0]

    state = _for(seconds, step, _connect_four_loop().init(KEY, game))
    return jax.device_get(jax.tree.leaves(state.model))


def _alphazero(seconds, games=256, moves=64, simulations=32):
    """Gumbel AlphaZero: the search plays, and the targets are its policy and the outcome."""
    env, (graph, params), optimizer = (
        pgx.make("connect_four"),
        nnx.split(Network()),
        optax.adam(1e-3),
    )

    def play(params, states, key):
        found = mctx_search(env, nnx.merge(graph, params), "Gumbel", simulations, key, states, 1.0)
        after = jax.vmap(env.step)(states, found.action)
        reward = after.rewards[jnp.arange(games), states.current_player]
        following = jaxeis.backup.select(
            after.terminated, jax.vmap(env.init)(jax.random.split(key, games)), after
        )
        return following, (
            states.observation.reshape(games, -1).astype(float),
            found.action_weights,
            reward,
            after.terminated,
        )

    def outcome(later, step):
        now = step[0] - later[0] * ~step[1], later[1] | step[1]
        return now, now

    def loss(params, x, policy, target, known):
        value, logits = jax.vmap(nnx.merge(graph, params))(x)
        return (known * (value - target) ** 2 + optax.softmax_cross_entropy(logits, policy)).mean()

    @jax.jit
    def step(key, state, _fade):
        params, memory, states = state
        states, (x, policy, *ends) = jax.lax.scan(
            lambda s, k: play(params, s, k), states, jax.random.split(key, moves)
        )
        targets = jax.lax.scan(
            outcome, (jnp.zeros(games), jnp.zeros(games, bool)), ends, reverse=True
        )[1]
        data = [a.reshape(games * moves, *a.shape[2:]) for a in (x, policy, *targets)]

        def update(carry, rows):
            updates, memory = optimizer.update(
                jax.grad(loss)(carry[0], *(a[rows] for a in data)), carry[1]
            )
            return (optax.apply_updates(carry[0], updates), memory), None

        rows = jax.random.randint(key, (4 * games * moves // 256, 256), 0, games * moves)
        return *jax.lax.scan(update, (params, memory), rows)[0], states

    start = params, optimizer.init(params), jax.vmap(env.init)(jax.random.split(KEY, games))
    return jax.device_get(jax.tree.leaves(_for(seconds, step, start)[0]))


def connect_four(quick: bool) -> None:
    """Both train at once, each on half of the cores. Both then play with the same search."""
    seconds, cores, futures = 1 if quick else 600, sorted(os.sched_getaffinity(0)), []
    with fresh_processes() as first, fresh_processes() as second:
        for pool, train, own in (
            (first, _eis, cores[::2]),
            (second, _alphazero, cores[1::2] or cores),
        ):
            os.sched_setaffinity(0, own)  # the child inherits it
            futures.append(pool.submit(train, seconds))
        os.sched_setaffinity(0, cores)
        mine, theirs = (future.result() for future in futures)
    board, (graph, like) = Board("connect_four"), nnx.split(Network())
    blank = jax.eval_shape(_connect_four_loop().init, KEY, board.game).model
    model = jax.tree.structure(blank).unflatten(mine)
    rival = nnx.merge(graph, jax.tree.structure(like).unflatten(theirs))

    def ours(x):
        value, logits = model.raw(board.game, False, model.standardise(x))
        return (model.mean + model.scale * value)[0], logits

    search, starts = jaxeis.GumbelMCTS(32, plain=True), board.positions(16 if quick else 1024, 4)
    players = [jaxeis.Planner(search, guide(network)) for network in (ours, rival)]
    results = np.concatenate(
        [
            side * jaxeis.play(KEY, board.game, *players[::side], starts=starts).returns
            for side in (1, -1)
        ]
    )
    share = (results > 0).sum() / (results != 0).sum()
    report(
        f"Connect Four after {seconds} s",
        f"wins {share:.0%} of {(results != 0).sum()} decided games",
        "65%",
        share >= 0.65,
    )


PARTS = [tic_tac_toe, connect_four]
