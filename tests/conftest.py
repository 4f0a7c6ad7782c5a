import os

# Most of the suite's time is compilation. Four devices let the sharding tests run anywhere.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
)
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")

import jax
import pytest


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def foreign():
    """For other libraries' environments, which rely on rank promotion and 32 bits."""
    with jax.numpy_rank_promotion("allow"), jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_code():
    """Each program holds memory maps, and XLA crashes at Linux's limit of 65,530 in a process."""
    yield
    jax.clear_caches()
