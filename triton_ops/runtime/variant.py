"""A kernel with all that is compiled into it."""

import hashlib
from dataclasses import dataclass
from typing import Any

import triton

from triton_ops._compat import language
from triton_ops._compat.launching import compile_kernel
from triton_ops.runtime.launch import WARP, KernelArg, Launch
from triton_ops.sizes import Size, leaves, map_leaves

# As in eager: libdevice keeps subnormals, and integers wrap around.
_OPTIONS: dict[str, Any] = {"enable_reflect_ftz": False, "sanitize_overflow": False}


class BuildError(RuntimeError):
    """A kernel could not be compiled or loaded. Nothing has been written.

    Caches keep only its text: the error's traceback and causes hold the tensors of the call that failed.
    """


def _without_values(leaf: Any, _: Any = None) -> Any:
    if isinstance(leaf, KernelArg):
        return KernelArg(leaf.type, None, leaf.multiple_of)
    return int(leaf) if type(leaf) is Size else leaf


@dataclass(frozen=True)
class Variant:
    name: str
    """What profilers show."""
    kernel: Any
    args: tuple[Any, ...]
    warps: int
    registers: int | None
    pdl: bool
    asserts: bool
    contracts: bool

    @staticmethod
    def of(launch: Launch, op: str) -> "Variant":
        """The forms of an op, routed or not, share their variants."""
        parts = "triton_ops", op.rpartition(".")[2].strip("_"), launch.kernel.__name__.removesuffix("_kernel")
        name = "_".join(parts).encode("ascii", "backslashreplace").decode().replace("\\", "_")
        args, warps, registers = map_leaves(_without_values, (launch.args, launch.warps, launch.registers))
        return Variant(
            name, launch.kernel, args, warps, registers, launch.pdl, launch.asserts, launch.contracts
        )

    @property
    def parameters(self) -> list[KernelArg]:
        return [leaf for leaf in leaves(self.args) if isinstance(leaf, KernelArg)]

    def digest(self) -> str:
        """The same in every process. It covers the source of all functions but this package's."""

        def lasting(leaf: Any, _: Any) -> Any:
            return language.lasting_name(leaf) if language.is_jit(leaf) else leaf

        return hashlib.sha256(repr(map_leaves(lasting, tuple(vars(self).values()))).encode()).hexdigest()

    def compile(self, target: Any) -> Any:
        constants, multiples = {}, {}

        def declare(leaf: Any, path: tuple[int, ...]) -> str:
            if not isinstance(leaf, KernelArg):
                constants[path] = leaf
                return "constexpr"
            if leaf.multiple_of > 1:
                multiples[path] = leaf.multiple_of
            return leaf.type

        signature = map_leaves(declare, self.args)
        # Plans count on their number of threads, also where a warp has 64.
        warps = max(1, self.warps * WARP // target.warp_size)
        options = {**_OPTIONS, "num_warps": warps, "maxnreg": self.registers, "debug": self.asserts}
        options["enable_fp_fusion"] = self.contracts
        if self.pdl and language.overlaps_launches(target):
            options["launch_pdl"] = True
        return compile_kernel(self.kernel, self.name, signature, constants, multiples, target, options)

    def failure(self, error: Exception) -> BuildError:
        """Triton buries a mistake in a function under an error for each of the functions around it."""
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        innermost = ([each for each in causes if isinstance(each, triton.CompilationError)] or causes)[-1]
        found = BuildError(
            f"triton_ops could not build its kernel {self.name}: {type(innermost).__name__}: {innermost}"
            + _cure(innermost)
        )
        found.__cause__ = causes[-1]
        return found


def _cure(error: BaseException) -> str:
    if isinstance(error, OSError):
        return "\nSet TRITON_CACHE_DIR to a folder that can be written and has room."
    if "C compiler" in str(error) or hasattr(error, "returncode"):
        return "\nInstall a C compiler and Python's headers, or name the compiler in CC."
    return ""
