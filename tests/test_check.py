import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis

from .small import Drift

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"step": lambda g, s, a, z: s}, r"step returned .*\(next state, reward\)"),
        ({"step": lambda g, s, a, z: ({"x": s}, 0)}, "keep the state's form"),
        ({"step": lambda g, s, a, z: (s, jnp.ones(2))}, "reward must be one number"),
        (
            {"step": lambda g, s, a, z: (s + 0.5, 0), "sample_state": lambda g, k: 1},
            "make sample_state return floats",
        ),
        (
            {"step": lambda g, s, a, z: (1.0, s), "sample_state": lambda g, k: jnp.ones(2)},
            "swap them",
        ),
        ({"step": lambda g, s, a, z: (s + RNG.normal(), 0), "noise": None}, "different results"),
        ({"noise": None}, "declares the game deterministic"),
        ({"step": lambda g, s, a, z: (s if s > 0 else -s, 0)}, "jnp.where"),
        ({"step": lambda g, s, a, z: (s, jnp.log(s))}, "step gave nan in state -0.*action 0"),
        ({"legal": lambda g, s: (s > 0)[None]}, r"legal gave \[False\] in state"),
        ({"legal": lambda g, s: jnp.ones(3, bool)}, r"legal returned .*bool\[1\]"),
        ({"maximizer": lambda g, s: jnp.sign(s)}, "maximizer returned float"),
        ({"features": lambda g, s: s / 0}, "features gave"),
        ({"initial_state": lambda g, k: jnp.ones(2)}, "initial_state returned"),
        ({"noise": jaxeis.Choice(lambda s, a: jnp.array([0.5, 0.4]))}, "sum to 1, not 0.9"),
    ],
)
def test_each_message_names_the_method_and_the_fix(key, changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxeis.solve(key, type("Broken", (Drift,), changes)())


def test_a_constructor_that_assigns_is_explained():
    class Assigning(Drift):
        def __init__(self):
            self.gain = 2.0

    with pytest.raises(TypeError, match="Annotate its fields"):
        Assigning()
