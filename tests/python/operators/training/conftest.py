import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    """The references are many tiny ATen calls, which a thread pool only slows."""
    set_threads(1)


@pytest.fixture
def exact_gpu_arithmetic():
    """cuDNN rounds float32 products to TF32 unless told not to."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
