import pytest

from tests.streaming.random_signals import check


def test_chunks_equal_the_whole_signal():
    assert 45 < sum(map(check, range(60))) < 60


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_on_other_backends(backend):
    assert any([check(seed, backend) for seed in range(60, 66)])  # noqa: C419
