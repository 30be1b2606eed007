import jax
import pytest


@pytest.fixture
def compiled():
    """The names of the wrapper's programs that XLA has compiled during the test."""
    names = []

    def note(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)
