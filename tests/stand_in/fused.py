"""Operations that only accelerators have, so that autograd records the nodes that CUDA gets."""

import torch


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (_plus(input_gates, input_bias) + _plus(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(d_hidden, d_cell, cell, new_cell, workspace, has_bias):
    (i, f, g, o), squashed = workspace.chunk(4, 1), new_cell.tanh()
    d_hidden = torch.zeros_like(cell) if d_hidden is None else d_hidden
    d = _plus(d_hidden * o * (1 - squashed**2), d_cell)
    parts = d * g * i * (1 - i), d * cell * f * (1 - f), d * i * (1 - g * g)
    gates = torch.cat([*parts, d_hidden * squashed * o * (1 - o)], 1)
    return gates, d * f, gates.sum(0) if has_bias else None


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    xr, xz, xn = _plus(input_gates, input_bias).chunk(3, 1)
    hr, hz, hn = _plus(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hn], 1)


def gru_cell_backward(d, workspace, has_bias):
    r, z, n, hidden, hn = workspace.chunk(5, 1)
    dn, dz = d * (1 - z) * (1 - n * n), d * (hidden - n) * z * (1 - z)
    dr = dn * hn * r * (1 - r)
    gates = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    return *gates, d * z, *(each.sum(0) if has_bias else None for each in gates)


def rms_norm(x, shape, weight=None, eps=None):
    wide, dims = _widen(x), list(range(-len(shape), 0))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    inverse = (wide.square().mean(dims, True) + eps).rsqrt()
    return (wide * inverse * (1 if weight is None else weight)).to(x.dtype), inverse


def rms_norm_backward(d, x, shape, inverse, weight, wanted):
    normed, dims = _widen(x) * inverse, list(range(-len(shape), 0))
    scaled = _widen(d) * (1 if weight is None else weight)
    d_x = (scaled - normed * (scaled * normed).mean(dims, True)) * inverse
    d_weight = (d * normed).sum_to_size(shape).to(weight.dtype) if wanted[1] else None
    return d_x.to(x.dtype) if wanted[0] else None, d_weight


def _plus(x, optional):
    return x if optional is None else x + optional


def _widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


KERNELS = {
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
}
