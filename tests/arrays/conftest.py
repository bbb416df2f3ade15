import pytest


@pytest.fixture
def small_loops_fused(monkeypatch):
    """Loops as small as the tests' are otherwise left to `lax.scan`."""
    monkeypatch.setattr("opforge.jax.loops.FUSED_FROM", 0)
