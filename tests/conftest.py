import gc
import os
from pathlib import Path

import pytest
import torch

import gradstep as gs

# Triton reads this when it is imported.
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    gc.freeze()  # or every search for a bare parameter's module would walk all imported packages


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _one_thread(request):
    """Waking a second thread costs tiny tensors more than it saves, and much more under load."""
    usual = torch.get_num_threads()
    torch.set_num_threads(usual if request.node.get_closest_marker("threaded") else 1)
    yield
    torch.set_num_threads(usual)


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


@pytest.fixture(scope="module")
def ray():
    """The `ray` module, started on loopback. Its workers can import the tests' modules."""
    tests = Path(__file__).parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "PYTHONPATH", os.pathsep.join(map(str, (tests, tests / "distributed"))), os.pathsep
        )
        with gs.local_ray(num_cpus=1, object_store_memory=2**28) as module:
            yield module
