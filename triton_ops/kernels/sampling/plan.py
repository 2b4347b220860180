"""Plans `filter_logits` and `sample`: a program for each row, with as many threads as the row can use."""

from collections.abc import Mapping

from triton_ops import dtypes, iterator
from triton_ops.iterator import Dim, count
from triton_ops.kernels.common.axis import index_bits, index_type, make_axis
from triton_ops.kernels.sampling.kernel import Args, Places, filter_row, rows_kernel, sample_row
from triton_ops.kernels.sampling.row import Tile
from triton_ops.runtime.launch import (
    TRITON_TYPES,
    VECTOR_BYTES,
    WARP,
    KernelArg,
    Launch,
    OperandSpec,
    Path,
    integer,
    pointer,
)

PROGRAMS = {128: (1, 4), 8192: (4, 8)}
"""By the longest row that takes them: the warps, and a thread's elements in a tile."""
LARGEST_PROGRAM = 16, 16
OVERHANG = 1 << 20


def plan(result: OperandSpec, logits: OperandSpec, others: Mapping[str, OperandSpec]) -> Launch:
    """The `others` go by the names in `Places`. All broadcast to the logits, whose last dim is the row."""
    specs, shape = (result, logits, *others.values()), logits.layout.shape
    line, lanes = iterator.split(shape, tuple(x.layout for x in specs), (len(shape) - 1,), 1)
    size, stride = shape[-1], line[0].strides[1] if line else 1
    warps, elements = next((each for most, each in PROGRAMS.items() if size <= most), LARGEST_PROGRAM)
    wide = dtypes.compute_type(logits.dtype)
    elements //= wide.itemsize // 4
    run = min(VECTOR_BYTES // logits.dtype.itemsize, elements)
    starts = size, *(dim.strides[1] for dim in lanes)
    if not (stride == 1 and logits.aligned and all(n % run == 0 for n in starts)):
        run = 1
    bits = index_bits((*line, *lanes), OVERHANG)
    args = Args(
        make_axis(lanes or (Dim(1, (0,) * len(specs)),), bits, [1] * len(specs)),
        integer(size, bits),
        1 if stride == 1 else integer(stride, bits),
        Places(**{name: k for k, name in enumerate(others, 2)}),
        tuple(x.is_number for x in specs),
        Tile(warps * WARP, elements // run, run, TRITON_TYPES[wide]),
        index_type(bits),
    )
    operands = tuple(KernelArg("i64") if x.is_number else pointer(x.dtype) for x in specs)
    work = sample_row if "seed" in others else filter_row
    return Launch(rows_kernel, count(lanes), warps, (operands, work, args), Path("rows", bits), asserts=True)
