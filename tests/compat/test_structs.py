"""The shortcuts that read torch's own memory see every change that asking torch would."""

import pytest
import torch
from support import vector
from torch import nn

import gradstep as gs
from gradstep.compat import structs
from gradstep.kernels.cpu.outline import outliner
from gradstep.kernels.cpu.snapshot import snapshot
from gradstep.step.graph import survey

pytestmark = pytest.mark.skipif(
    torch.__version__ >= structs._FIRST_UNTESTED, reason="the shortcuts are off on this torch"
)

CHANGES = {
    "other memory": lambda x: setattr(x, "data", x.data.clone()),
    "another dtype": lambda x: setattr(x, "data", x.data.view(torch.int32)),
    "another offset": lambda x: x.as_strided_((2, 2), (2, 1), 1),
    "other strides": lambda x: x.t_(),
    "another shape": lambda x: x.unsqueeze_(0),
    "lazily negated": lambda x: torch._C._set_neg(x, True),
    "shrunk storage": lambda x: x.untyped_storage().resize_(4),
    "shared memory": lambda x: x.share_memory_(),
    "copy on write": lambda x: torch._lazy_clone(x),
    "another class": lambda x: setattr(x, "__class__", nn.Parameter),
    "swapped": lambda x: torch.utils.swap_tensors(x, torch.eye(2).to_sparse()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_snapshot_sees(change):
    tensors = [torch.zeros(3), torch.zeros(9).resize_(2, 2), torch.zeros(())]
    is_untouched = snapshot(tensors)
    views = [x.add_(1).detach() for x in tensors]
    assert is_untouched() and views.pop(1).all()
    change(tensors[1])
    assert not is_untouched()


def test_a_snapshot_does_not_vouch_for_sizes_that_lie_elsewhere():
    assert not snapshot([torch.zeros([2] * 6)])()


def test_an_outline_has_the_leaves_of_a_survey_however_large_the_graph():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)

    cell, state, outline = nn.LSTMCell(3, 3), None, outliner()
    for length in range(60):
        state = cell(Double.apply(state[1]) if length else vector(1.0, 2.0, 3.0), state)
        loss = state[0].sum() if length % 2 else Double.apply(state[0].sum())
        (words, custom), found = outline(loss.grad_fn), survey([loss], True)
        assert memoryview(words).cast("q").tolist() == [0, *map(id, found.foreign)]
        assert custom[::-1] == found.custom


def test_a_graph_that_changes_after_equal_ones_is_surveyed_again():
    class Reentrant(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, given):
            with torch.enable_grad():
                hidden.sum().backward()
            return given

    class Second(torch.autograd.Function):
        forward = staticmethod(lambda context, x, dtype: (x + 0, x.to(dtype) + 0))
        backward = staticmethod(lambda context, first, second: (first, None))

    w, hidden, other = vector(0.0), vector(0.0), vector(0.0)
    opt, x = gs.SGD([w, hidden], lr=1), torch.ones(1, requires_grad=True)
    changes = [
        (lambda: (w.half() / 4).float().sum(), lambda report: report.loss_scale == 2**16),
        (lambda: (w + other).sum(), lambda report: other.grad is None),
        (lambda: (w + x).sum(), lambda report: x.grad is None),
        (lambda: Reentrant.apply(w + 0 * other).sum(), lambda report: hidden.item() == -1),
    ]
    for loss, is_right in changes:
        assert [opt.minimize(w.sum()).loss_scale for _ in range(3)] == [1] * 3
        assert is_right(opt.minimize(loss))
    dtypes = torch.float32, torch.float16, torch.float32
    scales = [opt.minimize(Second.apply(w, dtype)[0].sum()).loss_scale for dtype in dtypes]
    assert [scale > 1 for scale in scales] == [False, True, False]
