# mypy: ignore-errors
"""The GPU kernels. One program handles one chunk, so launches do not grow with the tensors.

Nothing is added atomically, so every sum has a fixed order and a resumed run is exact. Loops are
written with `while`, since Triton 3.6's interpreter cannot `range` over a value under NumPy 2.4.
"""

import triton
import triton.language as tl

from gradstep.kernels import trace

BLOCK = tl.constexpr(trace.BLOCK)
CHUNK_SIZE = tl.constexpr(8192)  # elements
WARPS = 4
# The elements that pass 1 reads at once: 16 bytes for each thread in half precision. Pass 2 takes
# a fraction of it, since it holds many more numbers for each element.
TILE = tl.constexpr(1024)

# A row of `layout`: its chunks, its size, where its numbers stand in `inputs`, whether its own
# tensors are 16-byte aligned, and from ADDRESSES on, their addresses.
FIRST_CHUNK, END_CHUNK, SIZE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
GRADIENT_AT, COUNTERS_AT, SCALARS_AT = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5)
ALIGNED, ADDRESSES = tl.constexpr(6), tl.constexpr(7)


@triton.jit(do_not_specialize=["width", "first"])
def measure(layout, width, owners, first, inputs, partials, DTYPE: tl.constexpr):
    """Pass 1 for a chunk: its norm, and the sum and maximum of its magnitudes."""
    chunk, _, gradient, start, middle, stop = _locate(layout, width, owners, first, inputs)
    if gradient == 0:
        middle, stop = start, start
    if tl.float64 == DTYPE:
        one, limit, rescale = _double(1.0), _double(1e150), _double(2.0**600)
    else:
        one = tl.full((), 1.0, tl.float32)
        limit, rescale = one * 1e15, one * 2.0**90
    factor = one
    squares, total, largest = _sum_chunk(gradient, start, middle, stop, factor, DTYPE)
    if (largest > limit) | ((largest > 0) & (largest * limit < 1)):  # squares leave the range
        factor = tl.where(largest > 1, divide(one, rescale), rescale)
        squares, total, _largest = _sum_chunk(gradient, start, middle, stop, factor, DTYPE)
    tl.store(partials + 3 * chunk, tl.sqrt(squares.to(tl.float64)) / factor.to(tl.float64))
    tl.store(partials + 3 * chunk + 1, total.to(tl.float64) / factor.to(tl.float64))
    tl.store(partials + 3 * chunk + 2, largest.to(tl.float64))


@triton.jit(do_not_specialize=["width"])
def total(layout, width, partials, statistics):
    """Joins the chunks of a row. The last row spans all chunks, and so gives the global norm."""
    index = tl.program_id(0).to(tl.int64)
    first = tl.load(layout + index * width + FIRST_CHUNK)
    end = tl.load(layout + index * width + END_CHUNK)
    sums, largest = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    chunk = first
    while chunk < end:
        at = chunk + tl.arange(0, TILE)
        sums += tl.load(partials + 3 * at + 1, at < end, 0.0)
        largest = tl.maximum(largest, tl.load(partials + 3 * at + 2, at < end, 0.0))
        chunk += TILE
    top = tl.max(largest)
    unit = tl.where((top > 0) & is_finite(top), top, _double(1.0))  # so that no square overflows
    squares = tl.zeros((TILE,), tl.float64)
    chunk = first
    while chunk < end:
        at = chunk + tl.arange(0, TILE)
        relative = tl.load(partials + 3 * at, at < end, 0.0) / unit
        squares += relative * relative
        chunk += TILE
    tl.store(statistics + 3 * index, tl.sqrt(tl.sum(squares)) * unit)
    tl.store(statistics + 3 * index + 1, tl.sum(sums))
    tl.store(statistics + 3 * index + 2, top)


@triton.jit(do_not_specialize=["width", "first"], do_not_specialize_on_alignment=["norm_at"])
def update(
    layout, width, owners, first, inputs, norm_at, SPAN: tl.constexpr, WANTS_GRADIENT: tl.constexpr
):
    """Pass 2 for a chunk. `SPAN` is a program that `triton_source` wrote out."""
    _, row, gradient, start, middle, stop = _locate(layout, width, owners, first, inputs)
    norm = tl.load(norm_at)
    if (norm <= read_double(inputs + 1)) & ((gradient != 0) == WANTS_GRADIENT):
        addresses, scalars = row + ADDRESSES, inputs + tl.load(row + SCALARS_AT)
        unscale, counters = read_double(inputs), inputs + tl.load(row + COUNTERS_AT)
        if start < middle:
            SPAN(gradient, addresses, scalars, norm, unscale, counters, start, middle, True)
        if middle < stop:
            SPAN(gradient, addresses, scalars, norm, unscale, counters, middle, stop, False)


@triton.jit
def _locate(layout, width, owners, first, inputs):
    """This program's chunk, in 64-bit offsets. Up to `middle` it is whole, aligned tiles."""
    chunk = first + tl.program_id(0).to(tl.int64)
    row = layout + tl.load(owners + chunk) * width
    gradient = tl.load(inputs + tl.load(row + GRADIENT_AT))
    start = (chunk - tl.load(row + FIRST_CHUNK)) * CHUNK_SIZE
    stop = tl.minimum(start + CHUNK_SIZE, tl.load(row + SIZE))
    aligned = (tl.load(row + ALIGNED) != 0) & (gradient % 16 == 0)
    return chunk, row, gradient, start, tl.where(aligned, stop // TILE * TILE, start), stop


@triton.jit
def _sum_chunk(gradient, start, middle, stop, factor, DTYPE: tl.constexpr):
    squares = tl.zeros((TILE,), factor.dtype)
    sums, largest = squares, squares
    for part in tl.static_range(2):
        first = start if part == 0 else middle
        end = middle if part == 0 else stop
        while first < end:
            x = tl.abs(load(gradient, first, end, DTYPE, TILE, part == 0, False)) * factor
            squares += x * x
            sums += x
            largest = tl.maximum(largest, x)
            first += TILE
    return tl.sum(squares), tl.sum(sums), tl.max(largest)


# What programs are written in


@triton.jit
def load(
    address, first, stop,
    DTYPE: tl.constexpr, COUNT: tl.constexpr, WIDE: tl.constexpr, OPTIONAL: tl.constexpr,
):  # fmt: skip
    """A tile of COUNT elements, in float32 or wider. A state that is not stored reads as zero."""
    pointers = _pointers(address, first, DTYPE, COUNT, WIDE)
    if WIDE and not OPTIONAL:
        x = tl.load(pointers)
    else:
        x = tl.load(pointers, _mask(address, first, stop, COUNT, WIDE), 0)
    return _widen(x, DTYPE)


@triton.jit
def store(
    x, address, first, stop,
    DTYPE: tl.constexpr, COUNT: tl.constexpr, WIDE: tl.constexpr, OPTIONAL: tl.constexpr,
):  # fmt: skip
    pointers = _pointers(address, first, DTYPE, COUNT, WIDE)
    if WIDE and not OPTIONAL:
        tl.store(pointers, _narrow(x, DTYPE))
    else:
        tl.store(pointers, _narrow(x, DTYPE), _mask(address, first, stop, COUNT, WIDE))


@triton.jit
def load_scale(address, first, stop, DTYPE: tl.constexpr, COUNT: tl.constexpr):
    """For each element of a tile, the number that its block has."""
    blocks = tl.arange(0, COUNT // BLOCK)
    pointers = address.to(tl.pointer_type(DTYPE)) + first // BLOCK + blocks
    return _for_each_element(tl.load(pointers, blocks * BLOCK < _left(first, stop), 0), COUNT)


@triton.jit
def store_scale(x, address, first, stop, DTYPE: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    pointers = address.to(tl.pointer_type(DTYPE)) + first // BLOCK + at // BLOCK
    tl.store(pointers, x, (at % BLOCK == 0) & (at < _left(first, stop)))


@triton.jit
def block_max(x, first, stop, COUNT: tl.constexpr):
    x = tl.where(tl.arange(0, COUNT) < _left(first, stop), x, float("-inf"))
    return _for_each_element(tl.max(tl.reshape(x, (COUNT // BLOCK, BLOCK)), 1), COUNT)


@triton.jit
def ulps(a, b):
    BITS: tl.constexpr = tl.int32 if a.dtype == tl.float32 else tl.int64
    return (a.to(BITS, bitcast=True) - b.to(BITS, bitcast=True)).to(a.dtype)


@triton.jit
def nudge(a, n):
    BITS: tl.constexpr = tl.int32 if a.dtype == tl.float32 else tl.int64
    return (a.to(BITS, bitcast=True) + n.to(BITS)).to(a.dtype, bitcast=True)


@triton.jit
def round_to(x, DTYPE: tl.constexpr):
    return _widen(_narrow(x, DTYPE), DTYPE)


@triton.jit
def divide(a, b):
    """Correctly rounded, as on the CPU. Triton's own float32 division and root are not."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def root(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def power(base, exponent):
    """Triton has a `pow` only in libdevice, which its interpreter cannot run."""
    a, b = base.to(tl.float64), exponent.to(tl.float64)
    a, b = tl.broadcast(a, b)
    size = tl.exp(tl.log(tl.where((a < 0) & (b == tl.floor(b)), -a, a)) * b)
    signed = tl.where((a < 0) & (tl.floor(b * 0.5) * 2 != b), -size, size)
    return tl.where(b == 0, _double(1.0), signed).to(base.dtype)


@triton.jit
def is_finite(x):
    return x - x == 0


@triton.jit
def read_double(pointer):
    return tl.load(pointer).to(tl.float64, bitcast=True)


@triton.jit
def _for_each_element(x, COUNT: tl.constexpr):
    return tl.reshape(tl.broadcast_to(x[:, None], (COUNT // BLOCK, BLOCK)), (COUNT,))


@triton.jit
def _left(first, stop):
    """The elements that remain of a chunk. Few, so comparing with it takes half the registers."""
    return (stop - first).to(tl.int32)


@triton.jit
def _double(VALUE: tl.constexpr):
    return tl.full((), VALUE, tl.float64)


@triton.jit
def _pointers(address, first, DTYPE: tl.constexpr, COUNT: tl.constexpr, WIDE: tl.constexpr):
    STORED: tl.constexpr = tl.uint16 if tl.bfloat16 == DTYPE else DTYPE
    address += first * (DTYPE.primitive_bitwidth // 8)
    if WIDE:
        # The hint sticks to an instruction, so it gets one that no unaligned path can share.
        pointer = tl.multiple_of((address & -16).to(tl.pointer_type(STORED)), 16)
    else:
        pointer = address.to(tl.pointer_type(STORED))
    return pointer + tl.arange(0, COUNT)


@triton.jit
def _mask(address, first, stop, COUNT: tl.constexpr, WIDE: tl.constexpr):
    # A number is spread before it is compared, since the interpreter cannot spread a condition.
    mask = tl.broadcast_to(address, (COUNT,)) != 0
    if not WIDE:
        mask &= tl.arange(0, COUNT) < _left(first, stop)
    return mask


@triton.jit
def _widen(x, DTYPE: tl.constexpr):
    if tl.bfloat16 == DTYPE:
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif tl.float16 == DTYPE:
        x = x.to(tl.float32)
    return x


@triton.jit
def _narrow(x, DTYPE: tl.constexpr):
    """To nearest, ties to even. bf16 goes by its bits, because the interpreter would truncate."""
    if tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        x = tl.where(x != x, 0x7FC0, rounded).to(tl.uint16)
    else:
        x = x.to(DTYPE)
    return x
