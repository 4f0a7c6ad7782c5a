import jax
import numpy as np

import jaxeis


class Box(jaxeis.Game):
    """With a discount of 0, the value is the reward."""

    discount: float = 0.0
    num_actions = 1
    noise = None

    def step(self, state, action, noise):
        return state, state["at"].sum() + 100 * state["lit"]

    def sample_state(self, key):
        first, second = jax.random.split(key)
        return {"at": jax.random.randint(first, (2,), 0, 4), "lit": jax.random.bernoulli(second)}


def test_other_coordinates_are_held_fixed_and_axes_are_named():
    axis = jaxeis.plot.value_and_policy(jaxeis.value_iteration(Box())).axes[0]
    dots = axis.collections[0]
    assert (axis.get_xlabel(), axis.get_ylabel()) == ("state['at'][0]", "state['at'][1]")
    assert np.ptp(dots.get_array() - dots.get_offsets().sum(1)) == 0
