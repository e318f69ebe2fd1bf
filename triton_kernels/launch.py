"""Launching a Triton kernel repeatedly without the host time of Triton's argument binding.

The tests exercise this path without a GPU, through the stand-in driver of `benchmarks/idle_driver.py`.
"""

from collections.abc import Callable

import torch
import triton
from triton.language import target_info

from .instructions import INTERPRETED

# A prepared launch calls a compiled kernel's launcher directly, as torch.compile's generated code does. That
# call is not a stable API, so Triton versions that the tests do not cover use `kernel[grid](...)`.
_IS_TESTED_VERSION = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"])
_runtime = triton.knobs.runtime


def compiler_options(warps: int) -> dict[str, int]:
    """Return the compiler options for a kernel with many scattered loads, on the current device."""
    # Triton's load pipelining helps only loads with regular addresses, and costs registers.
    options = {"num_warps": warps, "num_stages": 1}
    if not INTERPRETED and target_info.is_cuda():
        # Without a register limit, NVIDIA's assembler picks a low one in order to fit more warps. The kernel
        # then spills, or waits for one load before it starts the next. With the highest limit, the assembler
        # uses as many registers as the kernel needs.
        options["maxnreg"] = 255
    return options


class Launch:
    """A kernel with its grid and its fixed arguments. Each call supplies the leading tensor arguments.

    On every call, `kernel[grid](...)` binds the arguments, derives a specialisation from them and looks up
    the compiled code. A `Launch` does that only on its first call. Later calls pass addresses straight to the
    compiled kernel, so their tensors must have the same dtypes and device as in the first call.

    A call still goes through `kernel[grid](...)` if a tensor is not aligned to 16 bytes, if a profiler has
    installed a launch hook, or if the version of Triton is untested.

    Attributes:
        captured: a set to which the kernel's name is added if a CUDA graph captures the launch.
    """

    def __init__(
        self,
        kernel: triton.JITFunction,
        grid: tuple[int, ...],
        *,
        warps: int = 4,
        **arguments: torch.Tensor | int,
    ) -> None:
        self.kernel, self.grid, self.warps, self.arguments = kernel, (*grid, 1, 1)[:3], warps, arguments
        self.captured: set[str] | None = None
        self._launcher: Callable[..., None] | None = None

    def __call__(self, *tensors: torch.Tensor) -> None:
        """Launch the kernel on the current stream of the tensors' device."""
        addresses, unaligned = [], 0
        for tensor in tensors:
            addresses.append(address := tensor.data_ptr())
            unaligned |= address & 15  # Triton compiles different code for an unaligned address.
        # A profiler's hook must see every launch.
        if self._launcher is None or unaligned or getattr(_runtime.launch_enter_hook, "calls", True):
            return self._bind_and_launch(tensors, keep=not unaligned)
        if self._current_device() != self._device_index:
            with torch.cuda.device(self._device_index):
                return self(*tensors)
        stream = self._current_stream(self._device_index)
        self._launcher(*self.grid, stream, *self._handles, *addresses, *self._last_arguments)
        if stream:  # The default stream cannot be captured.
            self._record_capture()

    def _bind_and_launch(self, tensors: tuple[torch.Tensor, ...], *, keep: bool) -> None:
        """Launch in Triton's usual way. With `keep`, remember the compiled kernel for the next call."""
        with torch.cuda.device_of(tensors[0]):
            compiled = self.kernel[self.grid](*tensors, **self.arguments, **compiler_options(self.warps))
            if tensors[0].is_cuda:
                self._record_capture()
            if keep and _IS_TESTED_VERSION and not INTERPRETED:
                driver = triton.runtime.driver.active
                last = self.kernel.arg_names[len(tensors) :]
                self._current_device: Callable[[], int] = driver.get_current_device
                self._current_stream: Callable[[int], int] = driver.get_current_stream
                self._device_index = self._current_device()
                # Triton unloads a compiled kernel that nothing refers to.
                self._compiled = compiled
                # The three Nones are the launch metadata and the two profiler hooks.
                self._handles = compiled.function, compiled.packed_metadata, None, None, None
                self._last_arguments = tuple(_as_integer(self.arguments[name]) for name in last)
                self._launcher = compiled.run

    def _record_capture(self) -> None:
        if self.captured is not None and torch.cuda.is_current_stream_capturing():
            self.captured.add(self.kernel.__name__)


def _as_integer(argument: torch.Tensor | int) -> int:
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
