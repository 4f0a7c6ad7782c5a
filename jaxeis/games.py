"""Games with known answers. Each is short enough to copy as the start of your own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from .core import Game
from .noise import Choice, Normal, Uniform
from .tabular import TabularGame


class CaseStudy(Game):
    """The EIS paper's game (Appendix J). The maximizer moves in [0.1, 1.1]."""

    discount: float = 0.8
    std: float = 1.0
    num_actions = 5
    noise = Normal()

    def step(self, state: Array, action: Array, noise: Array) -> tuple[Array, Array]:
        move = 0.1 * (action + 1)
        low = jnp.where(state > 0, -1.1, 0.1)
        after = jnp.clip(move - abs(state) + self.std * noise, low, low + 1)
        return after, 3 * (abs(state) - 0.5) ** 2 - move

    def maximizer(self, state: Array) -> Array:
        return state > 0

    def sample_state(self, key: Array) -> Array:
        u = jax.random.uniform(key, minval=-1, maxval=1)
        return u + jnp.where(u < 0, -0.1, 0.1)


class Replacement(Game):
    """Optimal replacement (Munos and Szepesvári 2008): keep a machine (0) or replace it (1)."""

    discount: float = 0.6
    upkeep: float = 4.0
    price: float = 30.0
    rate: float = 0.5
    num_actions = 2
    noise = Uniform()

    def step(self, state: Array, action: Array, noise: Array) -> tuple[Array, Array]:
        wear = -jnp.log(noise) / self.rate
        keep = action == 0
        return jnp.where(keep, state, 0) + wear, -jnp.where(keep, self.upkeep * state, self.price)

    def sample_state(self, key: Array) -> Array:
        return jax.random.uniform(key, maxval=10)


class Spins(NamedTuple):
    first: Array  # whether the first player is still spinning
    room: Array  # how far the spinner's total is below 1
    deficit: Array  # the share of that room which the second player must use to win


class ShowcaseShowdown(Game):
    """Each player in turn adds U(0, 1) spins (1) until stopping (0). Above 1 loses at once, and
    otherwise the higher total wins. The value is the first player's chance of winning.

    The second player spins until ahead, as stopping sooner loses for certain.
    """

    discount: float = 1.0
    num_actions = 2
    noise = Uniform()

    def step(self, state: Spins, action: Array, noise: Array) -> tuple[Spins, Array]:
        room = state.room - noise
        behind = state.deficit * state.room - noise
        spun = Spins(state.first, room, jnp.where(state.first, 0, behind / jnp.maximum(room, 1e-9)))
        stopped = Spins(jnp.array(False), jnp.ones(()), 1 - state.room)
        after = jax.tree.map(lambda a, b: jnp.where(action == 1, a, b), spun, stopped)
        return after, ~state.first & (room < 0)

    def legal(self, state: Spins) -> Array:
        return jnp.array([state.first, True])

    def terminal(self, state: Spins) -> Array:
        return (state.room < 0) | (state.deficit < 0)

    def maximizer(self, state: Spins) -> Array:
        return state.first

    def initial_state(self, key: Array) -> Spins:
        return Spins(jnp.array(True), jnp.ones(()), jnp.zeros(()))

    def sample_state(self, key: Array) -> Spins:
        turn, room, deficit = jax.random.uniform(key, (3,))
        return Spins(turn < 0.5, room, jnp.where(turn < 0.5, 0, deficit))


class Scores(NamedTuple):
    first: Array  # whether the first player moves
    mine: Array
    theirs: Array
    turn: Array


class Pig(Game):
    """Roll (1) to add to the turn's total, or hold (0) to bank it. A 1 loses the turn's total.

    The value is the first player's chance of reaching `goal` first. Piglet uses a coin:
    `Pig(goal=2, faces=(0, 1))`.
    """

    goal: int = 100
    faces: tuple[int, ...] = (0, 2, 3, 4, 5, 6)  # points for each face; 0 ends the turn
    discount: float = 1.0
    num_actions = 2
    noise = property(lambda self: Choice(len(self.faces)))

    def step(self, state: Scores, action: Array, noise: Array) -> tuple[Scores, Array]:
        points = jnp.array(self.faces)[noise]
        rolled = state._replace(turn=jnp.minimum(state.turn + points, self.goal - state.mine))
        banked = state.mine + jnp.where(action == 0, state.turn, 0)
        passed = Scores(~state.first, state.theirs, banked, jnp.int32(0))
        goes_on = (action == 1) & (points > 0)
        after = jax.tree.map(lambda a, b: jnp.where(goes_on, a, b), rolled, passed)
        return after, state.first & self.terminal(after)

    def legal(self, state: Scores) -> Array:
        return jnp.array([state.turn > 0, True])

    def terminal(self, state: Scores) -> Array:
        return state.mine + state.turn >= self.goal

    def maximizer(self, state: Scores) -> Array:
        return state.first

    def initial_state(self, key: Array) -> Scores:
        return Scores(jnp.array(True), *jnp.zeros(3, jnp.int32))


class TicTacToe(Game):
    """Nine squares: 1 for X, who starts and maximizes, and -1 for O. A win for X is worth 1."""

    discount: float = 1.0
    num_actions = 9
    noise = None
    mover_view = True
    value_bound = 1.0

    def step(self, state: Array, action: Array, noise: None) -> tuple[Array, Array]:
        after = jnp.where(jnp.arange(9) == action, self._mark(state), state)
        return after, self._winner(after)

    def _mark(self, state: Array) -> Array:
        return jnp.where(self.maximizer(state), 1, -1).astype(state.dtype)

    def _winner(self, state: Array) -> Array:
        board = state.reshape(3, 3)
        lines = jnp.concatenate([board, board.T, state[None, ::4], state[None, 2:7:2]]).sum(1)
        return (lines == 3).any().astype(float) - (lines == -3).any().astype(float)

    def legal(self, state: Array) -> Array:
        return state == 0

    def terminal(self, state: Array) -> Array:
        return (self._winner(state) != 0) | (state != 0).all()

    def maximizer(self, state: Array) -> Array:
        return state.sum() == 0

    def features(self, state: Array) -> Array:
        return jnp.concatenate([state == self._mark(state), state == -self._mark(state)])

    def initial_state(self, key: Array) -> Array:
        return jnp.zeros(9, jnp.int8)


def four_rooms(goal: int = 103, success: float = 0.8, discount: float = 0.95) -> TabularGame:
    """Four Rooms (Sutton, Precup and Singh 1999): 104 cells, numbered row by row.

    A move goes its own way with chance `success`, else one of the other three. Each step in the
    cell `goal` pays 1.
    """
    free = np.ones((11, 11), bool)
    free[:, 5] = free[5, :5] = free[6, 6:] = False
    free[2, 5] = free[9, 5] = free[5, 1] = free[6, 8] = True
    cells = {tuple(cell): index for index, cell in enumerate(np.argwhere(free))}
    transitions = np.zeros((len(cells), 4, len(cells)))
    for (row, column), index in cells.items():
        for way, (down, right) in enumerate([(-1, 0), (0, 1), (1, 0), (0, -1)]):
            after = cells.get((row + down, column + right), index)
            transitions[index, :, after] += np.where(
                np.arange(4) == way, success, (1 - success) / 3
            )
    rewards = np.zeros((len(cells), 4))
    rewards[goal] = 1
    return TabularGame(transitions, rewards, discount)


def garnet(
    seed: int = 0,
    states: int = 50,
    actions: int = 4,
    branching: int = 10,
    discount: float = 0.9,
    two_players: bool = False,
) -> TabularGame:
    """A random game: each action has `branching` random successors and a reward in [0, 1]."""
    rng: Any = np.random.default_rng(seed)
    rows = states * actions
    chances = rng.dirichlet(np.ones(branching), rows).ravel()
    entries = chances, rng.integers(states, size=len(chances)), np.arange(rows + 1) * branching
    transitions = sparse.csr_array(entries, (rows, states))
    transitions.sum_duplicates()
    maximizer = rng.random(states) < 0.5 if two_players else None
    return TabularGame(transitions, rng.random((states, actions)), discount, maximizer)


BUNDLED: dict[str, Any] = {
    "case-study": CaseStudy,
    "replacement": Replacement,
    "showdown": ShowcaseShowdown,
    "pig": Pig,
    "tic-tac-toe": TicTacToe,
    "four-rooms": four_rooms,
    "garnet": garnet,
}
