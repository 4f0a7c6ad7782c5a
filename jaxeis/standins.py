"""Which audited states stand for the successors of the others."""

import numpy as np

SUSPECT_SHARE = 0.25  # of a random state's radius: a suspect is rare, so it stands for less
SAME = 1e-5  # states whose places are closer than this pool their draws
FARTHEST_PATCH = 4  # in compressed places; no state farther off than this is a neighbour


def compressed(places: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Places [N, E] with far ones drawn in, as few states are audited there; and a last
    coordinate that keeps the sides [N] far apart."""
    # Away from 0: SciPy's tree splits ties there at a denormal, which XLA's threads flush to 0,
    # and then it recurses until the process crashes.
    return 1e3 + np.column_stack([np.arcsinh(np.nan_to_num(places.astype(float))), 1e3 * sides])


def stand_ins(
    places: np.ndarray, random: np.ndarray, sources: np.ndarray, successors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of N successors, two of the S states [2, N] and their shares; and for each state,
    the nearest other that is `random`."""
    from scipy.spatial import KDTree

    common, rare = np.flatnonzero(random), np.flatnonzero(~random)
    tree = KDTree(places[common])
    distance, nearest = tree.query(successors, workers=-1)
    nearest = common[nearest]
    if len(rare):
        other, suspect = KDTree(places[rare]).query(successors, workers=-1)
        nearest = np.where(other < SUSPECT_SHARE * distance, rare[suspect], nearest)
    gaps, near = tree.query(places, 2)
    spacing = np.minimum(np.where(random, gaps[:, 1], gaps[:, 0]), 1)
    neighbours = np.where(
        random & (gaps[:, 1] < 1), common[near[:, 1] % len(common)], range(len(places))
    )

    # A move too short to leave its state's patch leaves it with a chance, so that drift is kept.
    moves = successors - places[sources]
    length = np.linalg.norm(moves, axis=1)
    short = np.flatnonzero(
        (((places[nearest] - places[sources]) * moves).sum(1) <= 0) & (length > 0)
    )
    nearest[short] = sources[short]
    ahead, leaves = nearest.copy(), np.zeros(len(nearest))
    for candidates in common, np.arange(len(places)):
        tree, step = KDTree(places[candidates]), np.maximum(spacing[sources], SAME)
        while len(trying := short[(leaves[short] == 0) & (step[short] < FARTHEST_PATCH)]):
            step *= 3
            origin, direction = places[sources[trying]], moves[trying] / length[trying, None]
            found = candidates[tree.query(origin + step[trying, None] * direction)[1]]
            advance = ((places[found] - origin) * direction).sum(1)
            patch = advance * np.where(random[sources[trying]], 1, SUSPECT_SHARE)
            ahead[trying] = found
            leaves[trying] = np.where(
                advance > 0, length[trying] / np.maximum(patch, length[trying]), 0
            )
    return np.stack([nearest, ahead]), np.stack([1 - leaves, leaves]), neighbours
