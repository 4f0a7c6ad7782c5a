import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxeis
from jaxeis.games import CaseStudy

from . import oracles, worker


@pytest.fixture
def mesh():
    devices = jax.devices("cpu")
    return jax.make_mesh((2, 2), ("a", "b"), devices=devices[:4])


@pytest.mark.parametrize(
    "search", [jaxeis.SparseSampling(2, 4), jaxeis.PUCT(12)], ids=["sparse", "puct"]
)
@pytest.mark.slow
def test_a_sharded_search_is_the_same_and_silent(key, mesh, search):
    sharded, states = search.replace(mesh=mesh), oracles.CASE_STATES[::62]
    assert len(states) % 4
    np.testing.assert_allclose(
        sharded(key, CaseStudy(), jnp.sin, states).q,
        search(key, CaseStudy(), jnp.sin, states).q,
        atol=1e-5,
    )
    compiled = (
        jax.jit(lambda s: sharded(key, CaseStudy(), jnp.sin, s).q).lower(states[:12]).compile()
    )
    assert len(compiled(states[:12]).addressable_shards[0].data) == 3
    assert not any(
        word in compiled.as_text()
        for word in ("all-reduce", "all-gather", "all-to-all", "collective")
    )


@pytest.mark.slow
def test_sharded_loops_are_the_same(key, mesh):
    states = oracles.CASE_STATES
    np.testing.assert_allclose(
        *(worker.run(mesh=x, iterations=3).value(states) for x in (mesh, None)), atol=1e-4
    )
    loop = jaxeis.IterVAML(
        jaxeis.LinearGaussian(steps=2, warmup=10),
        jaxeis.Grid(4),
        explorer=jaxeis.UniformStates(101),
        memory=1,
    )
    np.testing.assert_allclose(
        *(loop.replace(mesh=x).run(key, CaseStudy(), 3).value(states) for x in (mesh, None)),
        atol=1e-4,
    )
