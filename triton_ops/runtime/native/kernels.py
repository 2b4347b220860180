"""The launcher's kernels: from the store, compiled at once, or compiled in the background."""

import ctypes
import functools
import threading
from collections.abc import Iterable
from concurrent.futures import Future

import torch

from triton_ops import reporting
from triton_ops._compat.launching import nvidia_target
from triton_ops.runtime import background, binaries
from triton_ops.runtime.native import launcher, shared
from triton_ops.runtime.variant import BuildError, Variant

target_of = functools.cache(nvidia_target)


class Kernel:
    """A variant on one device. The launcher loads it when it is first launched."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        self.variant, self.target, self.shared = variant, target_of(device), shared.Kernel()
        self._failure: str | None = None
        self._job: Future[binaries.Binary] | None = None
        self._lock = threading.RLock()
        if binary := binaries.stored(variant, self.target):
            self._publish(binary)

    @property
    def is_settled(self) -> bool:
        return bool(self.shared.ready or self._failure)

    def check(self) -> None:
        if code := self.shared.load_error:
            raise BuildError(
                f"triton_ops could not load its kernel {self.variant.name}: the driver gave error {code}.\n"
                "Check that the GPU has free memory, and that the driver is as new as Triton needs."
            )
        if self._failure:
            raise BuildError(self._failure)

    def start(self) -> None:
        with self._lock:
            if not (self.is_settled or self._job):
                self._job = background.submit(self.variant, self.target)
                self._job.add_done_callback(self._finish)

    def wait(self) -> None:
        """It compiles the kernel here unless a worker has begun."""
        with self._lock:
            if not self.is_settled and (not self._job or self._job.cancel()):
                self._job = None
                try:
                    self._publish(binaries.build(self.variant, self.target))
                except BuildError as error:
                    self._failure = str(error)
            job = self._job
        if job and not self.is_settled:
            self._finish(job)

    def _finish(self, job: "Future[binaries.Binary]") -> None:
        if job.cancelled():
            return
        error = job.exception()
        with self._lock:
            if not (error or self.is_settled):
                self._publish(job.result())
            elif isinstance(error, Exception) and not self.is_settled:
                self._failure = str(error if isinstance(error, BuildError) else self.variant.failure(error))
                launcher.module.clear()  # or its plans would wait for good

    def _publish(self, binary: binaries.Binary) -> None:
        found = self.shared
        found.image, found.name, found.threads = binary.image, binary.name.encode(), binary.threads
        found.shared_bytes, found.pdl, found.parameters = binary.shared_bytes, binary.pdl, binary.parameters
        launcher.module.publish(ctypes.addressof(found))


KERNELS: dict[tuple[Variant, torch.device], Kernel] = {}
"""They stay for good: plans and CUDA graphs point to them."""


def kernel_for(variant: Variant, device: torch.device) -> Kernel:
    return KERNELS.get((variant, device)) or KERNELS.setdefault((variant, device), Kernel(variant, device))


def wait_for(kernels: Iterable[Kernel]) -> None:
    """One or two are compiled here sooner than a worker would start."""
    if missing := [kernel for kernel in kernels if not kernel.is_settled]:
        with reporting.waiting("kernels"):
            for kernel in missing[2:]:
                kernel.start()
            for kernel in missing:
                kernel.wait()
