import os

import pytest
import torch

# Triton reads this when it is imported.
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["numba", "eager", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """A back end's name. For the GPU's, tensors are created on it while the test runs."""
    if request.param == "triton" and HAS_GPU:
        pytest.skip("the interpreter is off, since Triton's kernels run on the GPU")
    if request.param != "cuda":
        yield request.param
        return
    with torch.device("cuda"):
        yield "triton"
