"""Turns the description of an op into registered overloads that run, differentiate and trace."""

from triton_ops.library.op import Derivative, Op, Output, Param, Values
from triton_ops.library.register import register

__all__ = ["Derivative", "Op", "Output", "Param", "Values", "register"]
