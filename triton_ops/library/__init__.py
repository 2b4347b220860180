"""Turns the declaration of an op into registered overloads that run, differentiate and trace."""

from triton_ops.library.aten import Aten
from triton_ops.library.gate import Gate
from triton_ops.library.op import Op, Output, Outs, Values
from triton_ops.library.register import register

__all__ = ["Aten", "Gate", "Op", "Output", "Outs", "Values", "register"]
