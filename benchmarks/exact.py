"""Exact solving beside QuantEcon and mdpax, and exhaustive search through pgx."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from scipy import sparse

import jaxeis

from .harness import KEY, in_fresh_process, installed, once, race, report

ACTIONS, BRANCHING, DISCOUNT, TOLERANCE = 4, 5, 0.95, 1e-4


def _problem(states: int, local: bool):
    """Successors anywhere, which mix at once; or nearby, as in a queue, which mix slowly."""
    rng, shape = np.random.default_rng(0), (states, ACTIONS, BRANCHING)
    near = np.arange(states)[:, None, None] + rng.integers(-10, 11, shape)
    successors = near % states if local else rng.integers(states, size=shape)
    return successors, rng.dirichlet(np.ones(BRANCHING), shape[:2]), rng.random(shape[:2])


def _mdpax(states: int, local: bool) -> float:
    """Seconds to solve. It turns x64 on for the whole process, so it gets its own."""
    jax.config.update("jax_enable_x64", True)
    from mdpax.core.problem import Problem
    from mdpax.solvers.value_iteration import ValueIteration

    successors, chances, rewards = map(jnp.asarray, _problem(states, local))

    class Tables(Problem):
        name = "tables"

        def _construct_state_space(self):
            return jnp.arange(states)

        def _construct_action_space(self):
            return jnp.arange(ACTIONS)

        def _construct_random_event_space(self):
            return jnp.arange(BRANCHING)

        def state_to_index(self, state):
            return state[0]

        def random_event_probability(self, state, action, event):
            return chances[state[0], action[0], event[0]]

        def transition(self, state, action, event):
            return successors[state[0], action[0], event], rewards[state[0], action[0]]

    options = {"convergence_test": "max_diff", "max_batch_size": 2**16, "verbose": 0}
    solver = ValueIteration(Tables(), gamma=DISCOUNT, epsilon=TOLERANCE, **options)
    solver.solve(max_iterations=1)  # compiles
    return once(lambda: solver.solve(max_iterations=5000).values)[0]


def tables(quick: bool) -> None:
    from quantecon.markov import DiscreteDP

    for local, states in [
        (local, n) for local in (False, True) for n in [10**3, 10**5, 10**6][: 1 if quick else 3]
    ]:
        successors, chances, rewards = _problem(states, local)
        starts = np.arange(rewards.size + 1) * BRANCHING
        rows = sparse.csr_matrix(
            (chances.ravel(), successors.ravel(), starts), (rewards.size, states)
        )
        rows.sum_duplicates()
        game = jaxeis.TabularGame(rows, rewards, DISCOUNT)
        peer = DiscreteDP(
            rewards.ravel(), rows, DISCOUNT, *np.indices(rewards.shape).reshape(2, -1)
        )
        # Its epsilon is for the policy; the value is within half of that.
        ours, *peers = race(
            lambda game=game: jaxeis.value_iteration(game, TOLERANCE),
            *(
                lambda k=k, peer=peer: peer.solve("mpi", epsilon=2 * TOLERANCE, k=k).v
                for k in (5, 20)
            ),
            repeats=1 if states > 10**5 else 3,
        )
        best = min(timing.warm for timing in peers)
        assert abs(ours.result.value(np.arange(states)) - peers[0].result).max() < 2 * TOLERANCE
        figure = (
            f"{ours.warm:.3g} s (first {ours.first:.3g}); "
            f"QuantEcon {best:.3g} s (first {peers[0].first:.3g})"
        )
        if states == 10**5:
            tracemalloc.start()
            jaxeis.value_iteration(game, TOLERANCE)
            figure += f"; {tracemalloc.get_traced_memory()[1] / rows.nnz:.0f} bytes a nonzero"
            tracemalloc.stop()
        if states <= 10**5 and not quick and installed("mdpax"):
            other = in_fresh_process(_mdpax, states, local)
            figure, best = f"{figure}; mdpax {other:.3g} s", min(best, other)
        name = f"{states:,} states, {'local' if local else 'random'}"
        report(
            name,
            f"{figure}; {best / ours.warm:.1f}x",
            "2x" * (states > 1000),
            best >= 2 * ours.warm,
        )


def pig(quick: bool) -> None:
    game = jaxeis.games.Pig(20 if quick else 100)
    seconds, solution = once(lambda: jaxeis.value_iteration(game))
    value, expected = solution.value(game.initial_state(KEY)), 0.6155585 if quick else 0.5305927
    report(
        f"Pig to {game.goal}",
        f"{value:.7f} in {seconds:.0f} s",
        str(expected),
        abs(value - expected) < 2e-7,
    )


def exhaustive(quick: bool) -> None:
    """The same number of bare pgx steps, with the outputs that a search needs, is the floor."""
    env, search = pgx.make("connect_four"), jaxeis.SparseSampling(2 if quick else 5)
    game, states = jaxeis.from_pgx(env), jax.vmap(env.init)(jax.random.split(KEY, 64))
    calls = search.cost(game, 64).transitions

    @jax.jit
    def bare(states):
        def step(total, turn):
            after = jax.vmap(lambda a: jax.vmap(env.step, (0, None))(states, (a + turn) % 7))(
                jnp.arange(7)
            )
            return total + after.rewards[..., 0] + after.terminated, None

        return jax.lax.scan(
            step,
            jnp.zeros((7, len(states.terminated))),
            jnp.arange(calls // 7 // len(states.terminated)),
        )[0]

    wide = jax.tree.map(lambda x: x.repeat(8, 0), states)
    ours, *floors = race(
        lambda: search(KEY, game, None, states), lambda: bare(states), lambda: bare(wide), repeats=3
    )
    share = min(floor.warm for floor in floors) / ours.warm
    report(
        "exhaustive search, time in pgx's step",
        f"{share:.0%}, at {calls / ours.warm / 1e6:.1f} M/s",
        "80%",
        share >= 0.8,
    )


PARTS = [tables, pig, exhaustive]
