"""The public functions and classes, and nothing else."""

from triton_ops.ops.indexing.gather_scatter import (
    gather as gather,
    index_add as index_add,
    index_add_ as index_add_,
    index_select as index_select,
    scatter_add as scatter_add,
    scatter_add_ as scatter_add_,
)
from triton_ops.ops.indexing.masked_select import masked_select as masked_select, nonzero as nonzero
from triton_ops.ops.indexing.topk import topk as topk
from triton_ops.ops.layout.cat import cat as cat, stack as stack
from triton_ops.ops.layout.flip import flip as flip, pad as pad, roll as roll
from triton_ops.ops.normalize.layer_norm import layer_norm as layer_norm, rms_norm as rms_norm
from triton_ops.ops.normalize.softmax import log_softmax as log_softmax, softmax as softmax
from triton_ops.ops.pointwise.activation import (
    elu as elu,
    elu_ as elu_,
    gelu as gelu,
    gelu_ as gelu_,
    hardsigmoid as hardsigmoid,
    hardsigmoid_ as hardsigmoid_,
    hardswish as hardswish,
    hardswish_ as hardswish_,
    hardtanh as hardtanh,
    hardtanh_ as hardtanh_,
    leaky_relu as leaky_relu,
    leaky_relu_ as leaky_relu_,
    mish as mish,
    mish_ as mish_,
    relu as relu,
    relu_ as relu_,
    sigmoid as sigmoid,
    sigmoid_ as sigmoid_,
    silu as silu,
    silu_ as silu_,
    softplus as softplus,
)
from triton_ops.ops.pointwise.arithmetic import (
    add as add,
    add_ as add_,
    addcdiv as addcdiv,
    addcdiv_ as addcdiv_,
    addcmul as addcmul,
    addcmul_ as addcmul_,
    lerp as lerp,
    lerp_ as lerp_,
    mul as mul,
    mul_ as mul_,
    neg as neg,
    neg_ as neg_,
    sub as sub,
    sub_ as sub_,
)
from triton_ops.ops.pointwise.bitwise import (
    bitwise_and as bitwise_and,
    bitwise_and_ as bitwise_and_,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_left_shift_ as bitwise_left_shift_,
    bitwise_not as bitwise_not,
    bitwise_not_ as bitwise_not_,
    bitwise_or as bitwise_or,
    bitwise_or_ as bitwise_or_,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_right_shift_ as bitwise_right_shift_,
    bitwise_xor as bitwise_xor,
    bitwise_xor_ as bitwise_xor_,
)
from triton_ops.ops.pointwise.clamp import (
    clamp as clamp,
    clamp_ as clamp_,
    fmax as fmax,
    fmin as fmin,
    maximum as maximum,
    minimum as minimum,
    nan_to_num as nan_to_num,
    nan_to_num_ as nan_to_num_,
)
from triton_ops.ops.pointwise.comparison import (
    eq as eq,
    eq_ as eq_,
    ge as ge,
    ge_ as ge_,
    gt as gt,
    gt_ as gt_,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    le as le,
    le_ as le_,
    logical_and as logical_and,
    logical_and_ as logical_and_,
    logical_not as logical_not,
    logical_not_ as logical_not_,
    logical_or as logical_or,
    logical_or_ as logical_or_,
    logical_xor as logical_xor,
    logical_xor_ as logical_xor_,
    lt as lt,
    lt_ as lt_,
    ne as ne,
    ne_ as ne_,
)
from triton_ops.ops.pointwise.copy import clone as clone, copy_ as copy_, fill_ as fill_, to as to
from triton_ops.ops.pointwise.custom.api import pointwise as pointwise
from triton_ops.ops.pointwise.division import (
    div as div,
    div_ as div_,
    floor_divide as floor_divide,
    floor_divide_ as floor_divide_,
    fmod as fmod,
    fmod_ as fmod_,
    reciprocal as reciprocal,
    reciprocal_ as reciprocal_,
    remainder as remainder,
    remainder_ as remainder_,
)
from triton_ops.ops.pointwise.powers import (
    erf as erf,
    erf_ as erf_,
    exp as exp,
    exp2 as exp2,
    exp2_ as exp2_,
    exp_ as exp_,
    expm1 as expm1,
    expm1_ as expm1_,
    hypot as hypot,
    hypot_ as hypot_,
    log as log,
    log1p as log1p,
    log1p_ as log1p_,
    log2 as log2,
    log2_ as log2_,
    log10 as log10,
    log10_ as log10_,
    log_ as log_,
    logaddexp as logaddexp,
    pow as pow,
    pow_ as pow_,
    rsqrt as rsqrt,
    rsqrt_ as rsqrt_,
    sqrt as sqrt,
    sqrt_ as sqrt_,
    square as square,
    square_ as square_,
)
from triton_ops.ops.pointwise.prelu import prelu as prelu
from triton_ops.ops.pointwise.rounding import (
    abs as abs,
    abs_ as abs_,
    ceil as ceil,
    ceil_ as ceil_,
    copysign as copysign,
    copysign_ as copysign_,
    floor as floor,
    floor_ as floor_,
    heaviside as heaviside,
    heaviside_ as heaviside_,
    round as round,
    round_ as round_,
    sign as sign,
    sign_ as sign_,
    trunc as trunc,
    trunc_ as trunc_,
)
from triton_ops.ops.pointwise.trigonometry import (
    acos as acos,
    acos_ as acos_,
    acosh as acosh,
    acosh_ as acosh_,
    asin as asin,
    asin_ as asin_,
    asinh as asinh,
    asinh_ as asinh_,
    atan as atan,
    atan2 as atan2,
    atan2_ as atan2_,
    atan_ as atan_,
    atanh as atanh,
    atanh_ as atanh_,
    cos as cos,
    cos_ as cos_,
    cosh as cosh,
    cosh_ as cosh_,
    sin as sin,
    sin_ as sin_,
    sinh as sinh,
    sinh_ as sinh_,
    tan as tan,
    tan_ as tan_,
    tanh as tanh,
    tanh_ as tanh_,
)
from triton_ops.ops.pointwise.where import (
    masked_fill as masked_fill,
    masked_fill_ as masked_fill_,
    where as where,
)
from triton_ops.ops.reduce.any_all import all as all, any as any
from triton_ops.ops.reduce.logsumexp import logsumexp as logsumexp
from triton_ops.ops.reduce.minmax import (
    amax as amax,
    amin as amin,
    argmax as argmax,
    argmin as argmin,
    max as max,
    min as min,
)
from triton_ops.ops.reduce.prod import prod as prod
from triton_ops.ops.reduce.sum import mean as mean, sum as sum
from triton_ops.ops.reduce.total_norm import total_norm as total_norm
from triton_ops.ops.reduce.vector_norm import vector_norm as vector_norm
from triton_ops.ops.scan.cummax import cummax as cummax, cummin as cummin
from triton_ops.ops.scan.cumsum import (
    cumprod as cumprod,
    cumprod_ as cumprod_,
    cumsum as cumsum,
    cumsum_ as cumsum_,
    logcumsumexp as logcumsumexp,
)
from triton_ops.ops.scan.linear_recurrence import linear_recurrence as linear_recurrence
from triton_ops.ops.window.unfold import fold as fold, unfold as unfold
from triton_ops.reporting import FallbackError as FallbackError, report as report
from triton_ops.routing.api import disable as disable, enable as enable, enabled as enabled
from triton_ops.routing.enable_for import enable_for as enable_for
