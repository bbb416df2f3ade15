"""`fuse` on the models of other libraries. `make test-published` installs those, and a missing one is a failure."""

import os

import pytest
import torch

# Otherwise transformers may look for kernels on its hub.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def default_dtype():
    """Sets it for one test. Some libraries make their states in the default dtype, whatever the model's."""
    before = torch.get_default_dtype()
    yield torch.set_default_dtype
    torch.set_default_dtype(before)
