"""What the layout ops of one tensor share."""

from collections.abc import Sequence

from torch import Tensor

from triton_ops.kernels.layout import plan as layout_plan
from triton_ops.kernels.layout.plan import Region
from triton_ops.library import Output
from triton_ops.library.checks import wrap_dim
from triton_ops.library.op import Schedule, inputs, spec_of


def copied(x: Tensor, target: Output, parts: Sequence[Region]) -> Schedule:
    return Schedule(layout_plan.plan(spec_of(target), [spec_of(x)], parts), inputs(1))


def batched_dims(dims: Sequence[int], rank: int) -> list[int]:
    return [wrap_dim(dim, rank) + 1 for dim in dims] if rank else []
