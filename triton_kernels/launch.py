"""A launch that is prepared once and run many times."""

from collections.abc import Callable

import torch
import triton
from triton.language import target_info

from .instructions import INTERPRETED


def compiler_options(warps: int) -> dict[str, int]:
    """Return the options with which a `Launch` has its kernel compiled, for the current device."""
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
        self.kernel, self.grid, self.warps, self.arguments = kernel, grid, warps, arguments
        self.captured: set[str] | None = None
        self._run: Callable[..., None] | None = None
        # These are set together with `_run`.
        self._last_arguments: tuple[int, ...]
        self._device_index: int
        self._current_device: Callable[[], int]
        self._current_stream: Callable[[int], int]

    def __call__(self, *tensors: torch.Tensor) -> None:
        """Launch the kernel on the current stream of the tensors' device."""
        addresses, address_bits = [], 0
        for tensor in tensors:
            addresses.append(address := tensor.data_ptr())
            address_bits |= address
        # Triton compiles other code for addresses that are not multiples of 16.
        aligned = not address_bits & 15
        if self._run is None or not aligned or self._current_device() != self._device_index:
            return self._bind_and_launch(tensors, keep=aligned)
        stream = self._current_stream(self._device_index)
        self._run(*addresses, *self._last_arguments, stream=stream)
        if stream:  # The default stream cannot be captured.
            self._note_capture()

    def _bind_and_launch(self, tensors: tuple[torch.Tensor, ...], *, keep: bool) -> None:
        """Launch in Triton's usual way. With `keep`, remember the compiled kernel for the next call."""
        with torch.cuda.device_of(tensors[0]):
            compiled = self.kernel[self.grid](*tensors, **self.arguments, **compiler_options(self.warps))
            if tensors[0].is_cuda:
                self._note_capture()
            if keep and compiled is not None:  # The interpreter compiles nothing.
                last = (self.arguments[name] for name in self.kernel.arg_names[len(tensors) :])
                self._last_arguments = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in last)
                driver = triton.runtime.driver.active
                self._current_device, self._current_stream = (
                    driver.get_current_device,
                    driver.get_current_stream,
                )
                self._device_index = self._current_device()
                self._run = compiled[(*self.grid, 1, 1)[:3]]

    def _note_capture(self) -> None:
        if self.captured is not None and torch.cuda.is_current_stream_capturing():
            self.captured.add(self.kernel.__name__)
