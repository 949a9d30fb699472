import gc
import os
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import stand_in
import torch
import triton_interpreter
from stand_in import selection
from stand_in.placement import Placement, float64_only_for_float64_weights

import gradstep as gs

HAS_GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run on a stand-in accelerator")


def pytest_configure(config):
    config.addinivalue_line("markers", "stand_in: uses the checks of the stand-in accelerator")
    config.addinivalue_line("markers", "on_host: is about the CPU, so --stand-in leaves it out")
    if config.option.stand_in or not HAS_GPU:
        triton_interpreter.turn_on()
    if config.option.stand_in:
        stand_in.install()


def pytest_generate_tests(metafunc):
    cuda = pytest.param("cuda", marks=pytest.mark.gpu)
    choices = {"backend": ["numba", "eager", "triton", cuda], "accelerator": [cuda]}
    if metafunc.config.option.stand_in:
        choices = {"backend": ["eager", "triton"], "accelerator": [stand_in.NAME]}
    given = {
        name.strip()
        for mark in metafunc.definition.iter_markers("parametrize")
        for name in (mark.args[0].split(",") if isinstance(mark.args[0], str) else mark.args[0])
    }
    for name, values in choices.items():
        if name in metafunc.fixturenames and name not in given:
            metafunc.parametrize(name, values, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.option.stand_in:
        by_default = config.args_source is not pytest.Config.ArgsSource.ARGS
        items[:] = [item for item in items if selection.is_fit(item, by_default)]
    else:
        items[:] = [item for item in items if not item.get_closest_marker("stand_in")]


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


@pytest.fixture(autouse=True)
def _on_stand_in(request):
    """Under --stand-in, tests that take no `accelerator` have their tensors put on it."""
    with ExitStack() as stack:
        if request.config.option.stand_in and "accelerator" not in request.fixturenames:
            stack.enter_context(Placement(stand_in.NAME))
            if not selection.has_float64(request.node):
                stack.enter_context(float64_only_for_float64_weights())
        yield


@pytest.fixture
def accelerator(request):
    """The name of the GPU, or of the stand-in. The test puts its tensors there itself."""
    return request.param


@pytest.fixture
def backend(request):
    """A back end's name. For the GPU's, the tensors that the test makes go to the GPU."""
    if request.param == "triton" and "TRITON_INTERPRET" not in os.environ:
        pytest.skip("the interpreter is off, since Triton's kernels run on the GPU")
    with Placement("cuda") if request.param == "cuda" else nullcontext():
        yield "triton" if request.param == "cuda" else request.param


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
