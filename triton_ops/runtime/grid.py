"""How programs are numbered. Kernels see a flat grid, and ask `program_id` and not Triton's.

HIP allows fewer than 2**32 threads along a dim, so there a longer grid is launched as several rows.
"""

import triton.language as tl

from triton_ops._compat import language
from triton_ops._compat.language import jit

ROW_THREADS = 2**31


@jit
def program_id() -> tl.tensor:
    if not language.INTERPRETING and language.compiling_ptx():
        return tl.program_id(0)
    else:
        return tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@jit
def kernel_in_rows(operands: tl.tuple, args: tl.tuple, kernel: tl.constexpr, programs: tl.tensor) -> None:
    """The last row may have programs to spare."""
    if program_id() < programs:
        kernel(operands, *args)
