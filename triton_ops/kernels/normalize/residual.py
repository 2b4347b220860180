"""The norm layers' normalizers, after a residual connection.

Forward, they normalize the sum of two streamed inputs, and give that as a second result. Backward, a third
streamed input is the sum's own gradient, which they add to the input's.
"""

import triton.language as tl

from triton_ops._compat.language import jit
from triton_ops.kernels.common.conversion import convert
from triton_ops.kernels.normalize import layer_norm, layer_norm_rescaled
from triton_ops.kernels.normalize.args import Config, Roles
from triton_ops.kernels.normalize.normalizer import Normalizer


@jit
def _added(inputs: tl.tuple, number: tl.tensor, roles: Roles, config: Config) -> tl.tuple:
    """The sum is rounded as it is stored, so that the gradient finds the same statistics."""
    added: tl.tuple = (convert(convert(inputs[0] + inputs[1], config.options.sum_type), config.wide),)
    for k in tl.static_range(2, len(inputs)):
        added += (inputs[k],)
    return added


@jit
def _with_sum(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    result, stats = layer_norm.normalized(inputs, state, count, eps, roles, config)
    return (result, inputs[0]), stats


@jit
def _rescaled_with_sum(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, eps: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    result, stats = layer_norm_rescaled.normalized(inputs, state, count, eps, roles, config)
    return (result, inputs[0]), stats


def _emitting(normalizer: Normalizer, first: object, second: object) -> Normalizer:
    assert normalizer.second_try
    return normalizer._replace(emit=first, second_try=normalizer.second_try._replace(emit=second))


def forward(options: layer_norm.Options) -> Normalizer:
    normalizer = layer_norm_rescaled.forward(options)._replace(prepare=_added, held=1, rereads=0)
    return _emitting(normalizer, _with_sum, _rescaled_with_sum)


@jit
def _third_last(inputs: tl.tuple, number: tl.tensor, roles: Roles, config: Config) -> tl.tuple:
    moved: tl.tuple = (inputs[0], inputs[1])
    for k in tl.static_range(3, len(inputs)):
        moved += (inputs[k],)
    moved += (inputs[2],)
    return moved


@jit
def _plus_last(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    return layer_norm.input_gradient(inputs, state, count, number, roles, config)[0] + inputs[
        len(inputs) - 1
    ], ()


@jit
def _rescaled_plus_last(
    inputs: tl.tuple, state: tl.tuple, count: tl.tensor, number: tl.tensor, roles: Roles, config: Config
) -> tl.tuple:
    found = layer_norm_rescaled.input_gradient(inputs, state, count, number, roles, config)[0]
    return found + inputs[len(inputs) - 1], ()


def gradient(options: layer_norm.Options) -> Normalizer:
    # Beside the sums for a weight and a bias, a third tile would spill.
    normalizer = layer_norm_rescaled.gradient(options)._replace(
        prepare=_third_last, late=int(options.centered)
    )
    return _emitting(normalizer, _plus_last, _rescaled_plus_last)
