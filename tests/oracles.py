"""Answers computed in NumPy and float64, with no code from jaxeis."""

import functools

import numpy as np
from scipy.special import ndtr


def backup(p, r, discount, maximizer, legal, terminal, values):
    """Q [S, A] and V [S] from tables p [S, A, S] and r [S, A]."""
    q = r + discount * p @ np.where(terminal, 0, values)
    high, low = np.where(legal, q, -np.inf).max(1), np.where(legal, q, np.inf).min(1)
    return q, np.where(terminal, 0, np.where(maximizer, high, low))


def iterate(tables, steps=3000, values=None):
    values = np.zeros(len(tables[1])) if values is None else values
    for _ in range(steps):
        q, values = backup(*tables, values)
    return q, values


def policy_value(p, r, discount, policy):
    chain = np.einsum("sa,sat->st", policy, p)
    return np.linalg.solve(np.eye(len(r)) - discount * chain, (policy * r).sum(1))


def random_tables(seed, states=6, actions=3, discount=0.7, branching=3):
    """A two-player game with masks, an ending and repeated moves."""
    rng = np.random.default_rng(seed)
    p = np.zeros((states, actions, states))
    for row in p.reshape(-1, states):
        row[rng.choice(states, branching, replace=False)] = rng.dirichlet(np.full(branching, 2.0))
    legal = rng.random((states, actions)) < 0.7
    legal[np.arange(states), rng.integers(actions, size=states)] = True
    rewards, maximizer = rng.uniform(-1, 1, (states, actions)), rng.random(states) < 0.5
    return p, rewards, discount, maximizer, legal, np.arange(states) == states - 1


CASE_STATES = np.concatenate([np.linspace(-1.1, -0.1, 401), np.linspace(0.1, 1.1, 401)])


@functools.cache
def case_study(discount=0.8, std=1.0, bins=2000):
    """V* of the case study as a function of states, from Gaussian masses in narrow bins.

    The expected next value depends only on the mean of the move, so it is tabulated over that.
    """
    sizes, moves = np.linspace(0.1, 1.1, bins + 1), 0.1 * np.arange(1, 6)[:, None]
    means = np.linspace(-1.0, 0.4, 1401)
    borders = np.concatenate([[-np.inf], (sizes[1:] + sizes[:-1]) / 2, [np.inf]])
    to_positive, to_negative = (
        np.diff(ndtr((borders - s * means[:, None]) / std)) for s in (1, -1)
    )
    rewards = 3 * (sizes - 0.5) ** 2 - moves
    high = low = np.zeros(bins + 1)
    for _ in range(int(9 / (1 - discount))):
        high = (rewards + discount * np.interp(moves - sizes, means, to_negative @ low)).max(0)
        low = (rewards + discount * np.interp(moves - sizes, means, to_positive @ high)).min(0)
    return lambda s: np.where(s > 0, np.interp(s, sizes, high), np.interp(-s, sizes, low))


def case_error(value, discount=0.8, std=1.0):
    return np.abs(np.asarray(value(CASE_STATES)) - case_study(discount, std)(CASE_STATES)).max()


THRESHOLD = 4.8664969


def replacement(x):
    """The closed form of Munos and Szepesvári."""
    x = np.minimum(x, THRESHOLD)
    return -10 * x + 30 * (np.exp(0.2 * (x - THRESHOLD)) - 1)


def linear_quadratic(x, gain, noise, discount):
    """The value of x' = gain * x + noise * N(0, 1) with reward -x²."""
    curvature = 1 / (1 - discount * gain**2)
    return -curvature * (x**2 + discount * noise**2 / (1 - discount))


def american_put(prices, dates=50, strike=40, rate=0.06, volatility=0.2):
    """Values [dates + 1, N] over a year, exercisable at each date, on a grid of log prices."""
    logs, dt = np.linspace(np.log(strike) - 2.5, np.log(strike) + 2.5, 20_001), 1 / dates
    moves = np.arange(-800, 801) * (logs[1] - logs[0])
    kernel = np.exp(-((moves - (rate - volatility**2 / 2) * dt) ** 2) / (2 * volatility**2 * dt))
    values = [payoff := np.maximum(strike - np.exp(logs), 0)]
    for _ in range(dates):
        waiting = np.correlate(np.pad(values[0], 800, "edge"), kernel / kernel.sum())
        values.insert(0, np.maximum(payoff, np.exp(-rate * dt) * waiting))
    return np.array([np.interp(np.log(prices), logs, x) for x in values])
