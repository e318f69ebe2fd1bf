"""A launch that is prepared once and run many times."""

from collections.abc import Callable

import torch
import triton
from triton.language import target_info

from .instructions import INTERPRETED

# A prepared launch calls a compiled kernel's launcher as torch.compile's code does. Triton does not promise
# that call's form, so versions that the tests have not seen take the usual way.
_KNOWS_THE_LAUNCHER = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"])
_runtime = triton.knobs.runtime


def compiler_options(warps: int) -> dict[str, int]:
    """Return the options with which to compile a kernel of many scattered loads, for the current device."""
    # Triton's pipelining of loads serves only those with regular addresses, and costs registers.
    options = {"num_warps": warps, "num_stages": 1}
    if not INTERPRETED and target_info.is_cuda():
        # Without a limit, NVIDIA's assembler picks a low one so as to fit more warps. It then spills, or
        # waits for one load before it starts the next. This is the highest: it takes what it needs.
        options["maxnreg"] = 255
    return options


class Launch:
    """A kernel with its grid and with all of its arguments but the first few, which are tensors.

    On every call, `kernel[grid](...)` binds the arguments, derives a specialisation from them and looks up
    the compiled code. Here only the first call does. Later ones hand addresses to the compiled kernel, so
    their tensors must have the first call's dtypes and device.

    Attributes:
        captured: a set that gains the kernel's name if a CUDA graph ever captures the launch.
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
            unaligned |= address & 15  # Triton compiles other code for such an address.
        # A profiler's hook must see every launch.
        if self._launcher is None or unaligned or getattr(_runtime.launch_enter_hook, "calls", True):
            return self._bind_and_launch(tensors, keep=not unaligned)
        if self._current_device() != self._device_index:
            with torch.cuda.device(self._device_index):
                return self(*tensors)
        stream = self._current_stream(self._device_index)
        self._launcher(*self.grid, stream, *self._handles, *addresses, *self._last_arguments)
        if stream:  # The default stream cannot be captured.
            self._note_capture()

    def _bind_and_launch(self, tensors: tuple[torch.Tensor, ...], *, keep: bool) -> None:
        """Launch in Triton's usual way. With `keep`, remember the compiled kernel for the next call."""
        with torch.cuda.device_of(tensors[0]):
            compiled = self.kernel[self.grid](*tensors, **self.arguments, **compiler_options(self.warps))
            if tensors[0].is_cuda:
                self._note_capture()
            if keep and _KNOWS_THE_LAUNCHER and not INTERPRETED:
                driver, last = triton.runtime.driver.active, self.kernel.arg_names[len(tensors) :]
                self._current_device: Callable[[], int] = driver.get_current_device
                self._current_stream: Callable[[int], int] = driver.get_current_stream
                self._device_index = self._current_device()
                # The last three are for the hooks. Triton unloads a compiled kernel that nothing holds.
                self._compiled, self._handles = (
                    compiled,
                    (compiled.function, compiled.packed_metadata, None, None, None),
                )
                self._last_arguments = tuple(_as_integer(self.arguments[name]) for name in last)
                self._launcher = compiled.run

    def _note_capture(self) -> None:
        if self.captured is not None and torch.cuda.is_current_stream_capturing():
            self.captured.add(self.kernel.__name__)


def _as_integer(argument: torch.Tensor | int) -> int:
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
