"""A checkpointed run in a process of its own: `python -m tests.worker folder [port rank]`."""

import sys

import jax
import numpy as np

import jaxeis
from jaxeis.games import CaseStudy

ITERATIONS = 40


def loop(mesh=None):
    return jaxeis.EIS(
        jaxeis.SparseSampling(1, 8), jaxeis.Grid(8), jaxeis.UniformStates(251), mesh=mesh
    )


def run(checkpoint=None, mesh=None, iterations=ITERATIONS):
    return loop(mesh).run(jax.random.key(0), CaseStudy(0.99), iterations, checkpoint=checkpoint)


if __name__ == "__main__":
    folder, *cluster = sys.argv[1:]
    mesh = None
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("roots",))
    print(run(jaxeis.Checkpoint(folder, every=1), mesh).value([0.3, -0.7]).tolist())
