import jax
import jax.numpy as jnp
import pytest

import jaxeis
from jaxeis.relevance import idle_leaves


def triple(**methods):
    """A game on three integers, of which only the last matters unless `methods` say otherwise."""
    plain = {
        "num_actions": 2,
        "noise": None,
        "step": lambda self, s, a, _: ((s[0] + 1, s[1] + s[2], s[2] + a), s[2]),
        "initial_state": lambda self, key: (0, 0, 0),
    }
    return type(jaxeis.Game)("Triple", (jaxeis.Game,), plain | methods)()


def looped(self, s, a, _):
    """The first leaf reaches the reward only in a loop's second round."""
    last = jax.lax.while_loop(lambda x: x[2] < 2, lambda x: (x[0], x[0], x[2] + 1), s)
    return s, last[1]


@pytest.mark.parametrize(
    ("methods", "idle"),
    [
        ({}, (0, 1)),
        ({"terminal": lambda self, s: s[0] > 9}, (1,)),
        ({"maximizer": lambda self, s: s[1] > 9}, (0,)),
        ({"legal": lambda self, s: jnp.arange(2) <= s[0]}, (1,)),
        ({"noise": jaxeis.Choice(lambda s, a: jnp.eye(2)[s[0] % 2])}, (1,)),
        ({"step": lambda self, s, a, _: ((s[0], s[0], s[1]), s[2])}, ()),  # two moves later
        ({"step": jax.jit(lambda self, s, a, _: ((s[0] + 1, *s[1:]), s[1] * s[2]))}, (0,)),
        ({"step": looped}, ()),
        ({"step": lambda self, s, a, _: (s, 1.0), "noise": jaxeis.Key()}, (0, 1, 2)),
        ({"features": lambda self, s: s[0]}, (0, 1)),
    ],
)
def test_idle_leaves(methods, idle):
    assert idle_leaves(triple(**methods)) == idle
