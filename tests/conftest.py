import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from conformance import QUICK_COMPILE

# Programs here are tiny and run a few times. `XLA_FLAGS= make test` compiles them as users do,
# as the README's test always does.
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILE)
jax.config.update("jax_num_cpu_devices", 8)
if "JAX_PLATFORMS" not in os.environ:  # `make gpu` sets it
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    jax.config.update("jax_platforms", "cpu")

# A test must not find what another has compiled, so those of the cache turn it on for themselves.
os.environ["JAXSYNC_CACHE"] = "off"
# Whether a compilation is announced depends on the time, and no test's output may.
os.environ["JAXSYNC_QUIET_COMPILE"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Else the collector keeps walking through all that torch and the tests have imported.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@pytest.fixture
def x64():
    """Run the test in float64, where an error in the logic cannot hide in rounding."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=["flax", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def compilations():
    """The names of the parallel programs that XLA has compiled during the test."""
    names = []

    def note(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration") and fun_name in (
            "jit(on_device)",
            "jit(_fun)",
        ):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)
