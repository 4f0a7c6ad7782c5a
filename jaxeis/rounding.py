"""How far the rounding of a game's numbers can move its exact values."""

import dataclasses

import numpy as np

from .iterate import Solved, carried
from .table import Table

MARGIN = 1.01  # covers the products of two roundings


def input_error(
    table: Table, discount: float, discount_precision: float, solved: Solved, enough: float
) -> float:
    """A bound for the rounding of the rewards, the probabilities and the discount.

    A rough bound, which is quicker, will do if it is below `enough`.
    """
    values, matrix = solved.values, table.transitions
    stakes = abs(table.rewards) if table.stakes is None else table.stakes
    relative = discount_precision if discount < 1 else 0.0  # 1 is exact
    worst = table.precision * (stakes.max() + np.ptp(values)) + relative * abs(values).max()
    if (rough := float(MARGIN * worst * solved.horizon)) <= enough or solved.interrupted:
        return rough
    # A row sums to 1 before and after rounding, so only its successors' differences count.
    means, deviations = matrix @ values, matrix.copy()
    deviations.data *= abs(values[matrix.indices] - np.repeat(means, np.diff(matrix.indptr)))
    moves = table.precision * deviations.sum(1) + relative * abs(means)
    errors = MARGIN * (table.precision * stakes + discount * moves.reshape(stakes.shape))
    error = carried(table, discount, values, errors, enough, doubt=2 * solved.error)
    if np.isinf(error):  # equally good actions form a loop, so follow the policy, which leaves it
        chosen = np.arange(len(stakes))[:, None] == solved.actions
        error = carried(dataclasses.replace(table, legal=chosen), discount, values, errors, enough)
    return error if np.isfinite(error) else rough
