# Generated: python signatures.py > triton_ops/__init__.pyi

from torch import Tensor

from triton_ops import flags as flags, testing as testing
from triton_ops.dtypes import Operand
from triton_ops.ops.indexing.gather_scatter import gather as gather
from triton_ops.ops.indexing.gather_scatter import index_add as index_add
from triton_ops.ops.indexing.gather_scatter import index_add_ as index_add_
from triton_ops.ops.indexing.gather_scatter import index_select as index_select
from triton_ops.ops.indexing.gather_scatter import scatter_add as scatter_add
from triton_ops.ops.indexing.gather_scatter import scatter_add_ as scatter_add_
from triton_ops.ops.indexing.masked_select import masked_select as masked_select
from triton_ops.ops.indexing.masked_select import nonzero as nonzero
from triton_ops.ops.indexing.topk import topk as topk
from triton_ops.ops.layout.cat import cat as cat
from triton_ops.ops.layout.cat import stack as stack
from triton_ops.ops.layout.flip import flip as flip
from triton_ops.ops.layout.pad import pad as pad
from triton_ops.ops.layout.roll import roll as roll
from triton_ops.ops.normalize.layer_norm import layer_norm as layer_norm
from triton_ops.ops.normalize.layer_norm import rms_norm as rms_norm
from triton_ops.ops.normalize.softmax import log_softmax as log_softmax
from triton_ops.ops.normalize.softmax import softmax as softmax
from triton_ops.ops.pointwise.activation import elu as elu
from triton_ops.ops.pointwise.activation import elu_ as elu_
from triton_ops.ops.pointwise.activation import gelu as gelu
from triton_ops.ops.pointwise.activation import gelu_ as gelu_
from triton_ops.ops.pointwise.activation import hardtanh as hardtanh
from triton_ops.ops.pointwise.activation import hardtanh_ as hardtanh_
from triton_ops.ops.pointwise.activation import leaky_relu as leaky_relu
from triton_ops.ops.pointwise.activation import leaky_relu_ as leaky_relu_
from triton_ops.ops.pointwise.activation import softplus as softplus
from triton_ops.ops.pointwise.arithmetic import add as add
from triton_ops.ops.pointwise.arithmetic import add_ as add_
from triton_ops.ops.pointwise.arithmetic import addcdiv as addcdiv
from triton_ops.ops.pointwise.arithmetic import addcdiv_ as addcdiv_
from triton_ops.ops.pointwise.arithmetic import addcmul as addcmul
from triton_ops.ops.pointwise.arithmetic import addcmul_ as addcmul_
from triton_ops.ops.pointwise.arithmetic import lerp as lerp
from triton_ops.ops.pointwise.arithmetic import lerp_ as lerp_
from triton_ops.ops.pointwise.arithmetic import sub as sub
from triton_ops.ops.pointwise.arithmetic import sub_ as sub_
from triton_ops.ops.pointwise.clamp import clamp as clamp
from triton_ops.ops.pointwise.clamp import clamp_ as clamp_
from triton_ops.ops.pointwise.clamp import nan_to_num as nan_to_num
from triton_ops.ops.pointwise.clamp import nan_to_num_ as nan_to_num_
from triton_ops.ops.pointwise.comparison import isfinite as isfinite
from triton_ops.ops.pointwise.comparison import isinf as isinf
from triton_ops.ops.pointwise.comparison import isnan as isnan
from triton_ops.ops.pointwise.copy import clone as clone
from triton_ops.ops.pointwise.copy import copy_ as copy_
from triton_ops.ops.pointwise.copy import fill_ as fill_
from triton_ops.ops.pointwise.copy import to as to
from triton_ops.ops.pointwise.custom.api import pointwise as pointwise
from triton_ops.ops.pointwise.division import div as div
from triton_ops.ops.pointwise.division import div_ as div_
from triton_ops.ops.pointwise.powers import pow as pow
from triton_ops.ops.pointwise.powers import pow_ as pow_
from triton_ops.ops.pointwise.prelu import prelu as prelu
from triton_ops.ops.pointwise.rounding import heaviside as heaviside
from triton_ops.ops.pointwise.rounding import heaviside_ as heaviside_
from triton_ops.ops.pointwise.rounding import round as round
from triton_ops.ops.pointwise.rounding import round_ as round_
from triton_ops.ops.pointwise.where import masked_fill as masked_fill
from triton_ops.ops.pointwise.where import masked_fill_ as masked_fill_
from triton_ops.ops.pointwise.where import where as where
from triton_ops.ops.reduce.any_all import all as all
from triton_ops.ops.reduce.any_all import any as any
from triton_ops.ops.reduce.logsumexp import logsumexp as logsumexp
from triton_ops.ops.reduce.minmax import amax as amax
from triton_ops.ops.reduce.minmax import amin as amin
from triton_ops.ops.reduce.minmax import argmax as argmax
from triton_ops.ops.reduce.minmax import argmin as argmin
from triton_ops.ops.reduce.minmax import max as max
from triton_ops.ops.reduce.minmax import min as min
from triton_ops.ops.reduce.prod import prod as prod
from triton_ops.ops.reduce.sum import mean as mean
from triton_ops.ops.reduce.sum import sum as sum
from triton_ops.ops.reduce.total_norm import total_norm as total_norm
from triton_ops.ops.reduce.var import std as std
from triton_ops.ops.reduce.var import std_mean as std_mean
from triton_ops.ops.reduce.var import var as var
from triton_ops.ops.reduce.var import var_mean as var_mean
from triton_ops.ops.reduce.vector_norm import vector_norm as vector_norm
from triton_ops.ops.scan.cummax import cummax as cummax
from triton_ops.ops.scan.cummax import cummin as cummin
from triton_ops.ops.scan.cumprod import cumprod as cumprod
from triton_ops.ops.scan.cumprod import cumprod_ as cumprod_
from triton_ops.ops.scan.cumsum import cumsum as cumsum
from triton_ops.ops.scan.cumsum import cumsum_ as cumsum_
from triton_ops.ops.scan.linear_recurrence import linear_recurrence as linear_recurrence
from triton_ops.ops.scan.logcumsumexp import logcumsumexp as logcumsumexp
from triton_ops.ops.window.unfold import fold as fold
from triton_ops.ops.window.unfold import unfold as unfold
from triton_ops.reporting import FallbackError as FallbackError
from triton_ops.reporting import report as report
from triton_ops.routing.api import disable as disable
from triton_ops.routing.api import enable as enable
from triton_ops.routing.api import enabled as enabled
from triton_ops.routing.enable_for import enable_for as enable_for

__version__: str

__all__ = [
    "FallbackError", "abs", "abs_", "acos", "acos_", "acosh", "acosh_", "add", "add_", "addcdiv",
    "addcdiv_", "addcmul", "addcmul_", "all", "amax", "amin", "any", "argmax", "argmin", "asin",
    "asin_", "asinh", "asinh_", "atan", "atan2", "atan2_", "atan_", "atanh", "atanh_", "bitwise_and",
    "bitwise_and_", "bitwise_left_shift", "bitwise_left_shift_", "bitwise_not", "bitwise_not_",
    "bitwise_or", "bitwise_or_", "bitwise_right_shift", "bitwise_right_shift_", "bitwise_xor",
    "bitwise_xor_", "cat", "ceil", "ceil_", "clamp", "clamp_", "clone", "copy_", "copysign",
    "copysign_", "cos", "cos_", "cosh", "cosh_", "cummax", "cummin", "cumprod", "cumprod_", "cumsum",
    "cumsum_", "disable", "div", "div_", "elu", "elu_", "enable", "enable_for", "enabled", "eq", "eq_",
    "erf", "erf_", "exp", "exp2", "exp2_", "exp_", "expm1", "expm1_", "fill_", "flags", "flip", "floor",
    "floor_", "floor_divide", "floor_divide_", "fmax", "fmin", "fmod", "fmod_", "fold", "gather", "ge",
    "ge_", "gelu", "gelu_", "gt", "gt_", "hardsigmoid", "hardsigmoid_", "hardswish", "hardswish_",
    "hardtanh", "hardtanh_", "heaviside", "heaviside_", "hypot", "hypot_", "index_add", "index_add_",
    "index_select", "isfinite", "isinf", "isnan", "layer_norm", "le", "le_", "leaky_relu",
    "leaky_relu_", "lerp", "lerp_", "linear_recurrence", "log", "log10", "log10_", "log1p", "log1p_",
    "log2", "log2_", "log_", "log_softmax", "logaddexp", "logcumsumexp", "logical_and", "logical_and_",
    "logical_not", "logical_not_", "logical_or", "logical_or_", "logical_xor", "logical_xor_",
    "logsumexp", "lt", "lt_", "masked_fill", "masked_fill_", "masked_select", "max", "maximum", "mean",
    "min", "minimum", "mish", "mish_", "mul", "mul_", "nan_to_num", "nan_to_num_", "ne", "ne_", "neg",
    "neg_", "nonzero", "pad", "pointwise", "pow", "pow_", "prelu", "prod", "reciprocal", "reciprocal_",
    "relu", "relu_", "remainder", "remainder_", "report", "rms_norm", "roll", "round", "round_",
    "rsqrt", "rsqrt_", "scatter_add", "scatter_add_", "sigmoid", "sigmoid_", "sign", "sign_", "silu",
    "silu_", "sin", "sin_", "sinh", "sinh_", "softmax", "softplus", "sqrt", "sqrt_", "square",
    "square_", "stack", "std", "std_mean", "sub", "sub_", "sum", "tan", "tan_", "tanh", "tanh_",
    "testing", "to", "topk", "total_norm", "trunc", "trunc_", "unfold", "var", "var_mean",
    "vector_norm", "where",
]

def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`abs` element by element, as `torch.abs`."""

def abs_(input: Tensor) -> Tensor:
    """`abs`, written into `input`."""

def acos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`acos` element by element, as `torch.acos`."""

def acos_(input: Tensor) -> Tensor:
    """`acos`, written into `input`."""

def acosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`acosh` element by element, as `torch.acosh`."""

def acosh_(input: Tensor) -> Tensor:
    """`acosh`, written into `input`."""

def asin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`asin` element by element, as `torch.asin`."""

def asin_(input: Tensor) -> Tensor:
    """`asin`, written into `input`."""

def asinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`asinh` element by element, as `torch.asinh`."""

def asinh_(input: Tensor) -> Tensor:
    """`asinh`, written into `input`."""

def atan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`atan` element by element, as `torch.atan`."""

def atan2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`atan2` element by element, as `torch.atan2`."""

def atan2_(input: Tensor, other: Tensor) -> Tensor:
    """`atan2`, written into `input`."""

def atan_(input: Tensor) -> Tensor:
    """`atan`, written into `input`."""

def atanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`atanh` element by element, as `torch.atanh`."""

def atanh_(input: Tensor) -> Tensor:
    """`atanh`, written into `input`."""

def bitwise_and(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`bitwise_and` element by element, as `torch.bitwise_and`."""

def bitwise_and_(input: Tensor, other: Operand) -> Tensor:
    """`bitwise_and`, written into `input`."""

def bitwise_left_shift(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`bitwise_left_shift` element by element, as `torch.bitwise_left_shift`."""

def bitwise_left_shift_(input: Tensor, other: Operand) -> Tensor:
    """`bitwise_left_shift`, written into `input`."""

def bitwise_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`bitwise_not` element by element, as `torch.bitwise_not`."""

def bitwise_not_(input: Tensor) -> Tensor:
    """`bitwise_not`, written into `input`."""

def bitwise_or(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`bitwise_or` element by element, as `torch.bitwise_or`."""

def bitwise_or_(input: Tensor, other: Operand) -> Tensor:
    """`bitwise_or`, written into `input`."""

def bitwise_right_shift(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`bitwise_right_shift` element by element, as `torch.bitwise_right_shift`."""

def bitwise_right_shift_(input: Tensor, other: Operand) -> Tensor:
    """`bitwise_right_shift`, written into `input`."""

def bitwise_xor(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`bitwise_xor` element by element, as `torch.bitwise_xor`."""

def bitwise_xor_(input: Tensor, other: Operand) -> Tensor:
    """`bitwise_xor`, written into `input`."""

def ceil(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`ceil` element by element, as `torch.ceil`."""

def ceil_(input: Tensor) -> Tensor:
    """`ceil`, written into `input`."""

def copysign(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`copysign` element by element, as `torch.copysign`."""

def copysign_(input: Tensor, other: Operand) -> Tensor:
    """`copysign`, written into `input`."""

def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`cos` element by element, as `torch.cos`."""

def cos_(input: Tensor) -> Tensor:
    """`cos`, written into `input`."""

def cosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`cosh` element by element, as `torch.cosh`."""

def cosh_(input: Tensor) -> Tensor:
    """`cosh`, written into `input`."""

def eq(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`eq` element by element, as `torch.eq`."""

def eq_(input: Tensor, other: Operand) -> Tensor:
    """`eq`, written into `input`."""

def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`erf` element by element, as `torch.erf`."""

def erf_(input: Tensor) -> Tensor:
    """`erf`, written into `input`."""

def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp` element by element, as `torch.exp`."""

def exp2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp2` element by element, as `torch.exp2`."""

def exp2_(input: Tensor) -> Tensor:
    """`exp2`, written into `input`."""

def exp_(input: Tensor) -> Tensor:
    """`exp`, written into `input`."""

def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`expm1` element by element, as `torch.expm1`."""

def expm1_(input: Tensor) -> Tensor:
    """`expm1`, written into `input`."""

def floor(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`floor` element by element, as `torch.floor`."""

def floor_(input: Tensor) -> Tensor:
    """`floor`, written into `input`."""

def floor_divide(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`floor_divide` element by element, as `torch.floor_divide`."""

def floor_divide_(input: Tensor, other: Operand) -> Tensor:
    """`floor_divide`, written into `input`."""

def fmax(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`fmax` element by element, as `torch.fmax`."""

def fmin(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`fmin` element by element, as `torch.fmin`."""

def fmod(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`fmod` element by element, as `torch.fmod`."""

def fmod_(input: Tensor, other: Operand) -> Tensor:
    """`fmod`, written into `input`."""

def ge(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`ge` element by element, as `torch.ge`."""

def ge_(input: Tensor, other: Operand) -> Tensor:
    """`ge`, written into `input`."""

def gt(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`gt` element by element, as `torch.gt`."""

def gt_(input: Tensor, other: Operand) -> Tensor:
    """`gt`, written into `input`."""

def hardsigmoid(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`hardsigmoid` of each element, as `torch.nn.functional.hardsigmoid`."""

def hardsigmoid_(input: Tensor) -> Tensor:
    """`hardsigmoid`, written into `input`."""

def hardswish(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`hardswish` of each element, as `torch.nn.functional.hardswish`."""

def hardswish_(input: Tensor) -> Tensor:
    """`hardswish`, written into `input`."""

def hypot(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`hypot` element by element, as `torch.hypot`."""

def hypot_(input: Tensor, other: Tensor) -> Tensor:
    """`hypot`, written into `input`."""

def le(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`le` element by element, as `torch.le`."""

def le_(input: Tensor, other: Operand) -> Tensor:
    """`le`, written into `input`."""

def log(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log` element by element, as `torch.log`."""

def log10(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log10` element by element, as `torch.log10`."""

def log10_(input: Tensor) -> Tensor:
    """`log10`, written into `input`."""

def log1p(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log1p` element by element, as `torch.log1p`."""

def log1p_(input: Tensor) -> Tensor:
    """`log1p`, written into `input`."""

def log2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log2` element by element, as `torch.log2`."""

def log2_(input: Tensor) -> Tensor:
    """`log2`, written into `input`."""

def log_(input: Tensor) -> Tensor:
    """`log`, written into `input`."""

def logaddexp(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`logaddexp` element by element, as `torch.logaddexp`."""

def logical_and(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`logical_and` element by element, as `torch.logical_and`."""

def logical_and_(input: Tensor, other: Tensor) -> Tensor:
    """`logical_and`, written into `input`."""

def logical_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`logical_not` element by element, as `torch.logical_not`."""

def logical_not_(input: Tensor) -> Tensor:
    """`logical_not`, written into `input`."""

def logical_or(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`logical_or` element by element, as `torch.logical_or`."""

def logical_or_(input: Tensor, other: Tensor) -> Tensor:
    """`logical_or`, written into `input`."""

def logical_xor(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`logical_xor` element by element, as `torch.logical_xor`."""

def logical_xor_(input: Tensor, other: Tensor) -> Tensor:
    """`logical_xor`, written into `input`."""

def lt(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`lt` element by element, as `torch.lt`."""

def lt_(input: Tensor, other: Operand) -> Tensor:
    """`lt`, written into `input`."""

def maximum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`maximum` element by element, as `torch.maximum`."""

def minimum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`minimum` element by element, as `torch.minimum`."""

def mish(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`mish` of each element, as `torch.nn.functional.mish`."""

def mish_(input: Tensor) -> Tensor:
    """`mish`, written into `input`."""

def mul(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`mul` element by element, as `torch.mul`."""

def mul_(input: Tensor, other: Operand) -> Tensor:
    """`mul`, written into `input`."""

def ne(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`ne` element by element, as `torch.ne`."""

def ne_(input: Tensor, other: Operand) -> Tensor:
    """`ne`, written into `input`."""

def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`neg` element by element, as `torch.neg`."""

def neg_(input: Tensor) -> Tensor:
    """`neg`, written into `input`."""

def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`reciprocal` element by element, as `torch.reciprocal`."""

def reciprocal_(input: Tensor) -> Tensor:
    """`reciprocal`, written into `input`."""

def relu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`relu` of each element, as `torch.nn.functional.relu`."""

def relu_(input: Tensor) -> Tensor:
    """`relu`, written into `input`."""

def remainder(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """`remainder` element by element, as `torch.remainder`."""

def remainder_(input: Tensor, other: Operand) -> Tensor:
    """`remainder`, written into `input`."""

def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`rsqrt` element by element, as `torch.rsqrt`."""

def rsqrt_(input: Tensor) -> Tensor:
    """`rsqrt`, written into `input`."""

def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sigmoid` element by element, as `torch.sigmoid`."""

def sigmoid_(input: Tensor) -> Tensor:
    """`sigmoid`, written into `input`."""

def sign(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sign` element by element, as `torch.sign`."""

def sign_(input: Tensor) -> Tensor:
    """`sign`, written into `input`."""

def silu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`silu` of each element, as `torch.nn.functional.silu`."""

def silu_(input: Tensor) -> Tensor:
    """`silu`, written into `input`."""

def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sin` element by element, as `torch.sin`."""

def sin_(input: Tensor) -> Tensor:
    """`sin`, written into `input`."""

def sinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sinh` element by element, as `torch.sinh`."""

def sinh_(input: Tensor) -> Tensor:
    """`sinh`, written into `input`."""

def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sqrt` element by element, as `torch.sqrt`."""

def sqrt_(input: Tensor) -> Tensor:
    """`sqrt`, written into `input`."""

def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`square` element by element, as `torch.square`."""

def square_(input: Tensor) -> Tensor:
    """`square`, written into `input`."""

def tan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`tan` element by element, as `torch.tan`."""

def tan_(input: Tensor) -> Tensor:
    """`tan`, written into `input`."""

def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`tanh` element by element, as `torch.tanh`."""

def tanh_(input: Tensor) -> Tensor:
    """`tanh`, written into `input`."""

def trunc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`trunc` element by element, as `torch.trunc`."""

def trunc_(input: Tensor) -> Tensor:
    """`trunc`, written into `input`."""
