"""Turns the description of an op into registered overloads that run, differentiate and trace."""

from triton_ops.library.op import Op, Output, Outs, Param, Values
from triton_ops.library.register import register

__all__ = ["Op", "Output", "Outs", "Param", "Values", "register"]
