"""A Triton driver for a GPU that is not there. Kernels are bound, compiled and cached, and then not run.

With it, CPU tensors take the path that GPU tensors take, up to the call into the vendor's driver. Their
results are uninitialised memory. It needs a process in which TRITON_INTERPRET is not set.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from sparsetensor.backends import selection

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# The least that a program may have on any of them.
_SHARED_BYTES = 64 * 1024


class Loaded(NamedTuple):
    """A kernel that Triton has compiled and handed to the driver."""

    name: str
    binary: bytes


class Launched(NamedTuple):
    """One launch. A tensor among the arguments is given as its address."""

    kernel: Loaded
    grid: tuple[int, ...]
    device: int
    stream: int
    arguments: tuple[int, ...]


class IdleDriver:
    """What Triton asks of a driver.

    Attributes:
        loaded: every kernel that has been compiled for it, in order.
        launches: every launch since this was set to a list. Nothing is recorded while it is None.
        device: the index of the current device.
        stream: the handle of the current stream.
    """

    def __init__(self, target: str) -> None:
        self.loaded: list[Loaded] = []
        self.launches: list[Launched] | None = None
        self.stream = 0
        # Triton keeps its compiled kernels by device, so each target has an index that no real device has.
        self._target, self.device = TARGETS[target], 100 + list(TARGETS).index(target)
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": _SHARED_BYTES},
            load_binary=self._load_binary,
            unload_module=lambda module: None,
        )

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return self.stream

    def _load_binary(self, name: str, binary: bytes, *_: int) -> tuple[Loaded, Loaded, int, int, int]:
        """Return the module, the function, the registers, the spills and the most threads."""
        self.loaded.append(kernel := Loaded(name, binary))
        return kernel, kernel, 0, 0, 1024

    def launcher_cls(self, source: object, metadata: object) -> Callable[..., None]:
        def launch(
            x: int,
            y: int,
            z: int,
            stream: int,
            kernel: Loaded,
            metadata: object,
            description: object,
            enter_hook: Callable[[object], None] | None,
            exit_hook: Callable[[object], None] | None,
            *arguments: Any,
        ) -> None:
            if enter_hook is not None and exit_hook is not None:
                enter_hook(description)
                exit_hook(description)
            if self.launches is not None:
                integers = tuple(one.data_ptr() if hasattr(one, "data_ptr") else one for one in arguments)
                self.launches.append(Launched(kernel, (x, y, z), self.device, stream, integers))

        return launch


# A compiled kernel keeps the launcher that it got first.
_driver_for = cache(IdleDriver)


@contextmanager
def idle_gpu(target: str = "sm_90") -> Iterator[IdleDriver]:
    """Make Triton the CPU's default backend, over an idle driver. Masks must be packed before the block."""
    driver = _driver_for(target)
    driver.launches, driver.stream = None, 0
    with (
        mock.patch.object(triton.runtime.driver, "_active", None),
        mock.patch.dict(selection._DEFAULTS, cpu=selection.BackendName.TRITON),
    ):
        triton.runtime.driver.set_active(driver)
        _forget_choices()
        try:
            yield driver
        finally:
            _forget_choices()


def _forget_choices() -> None:
    selection._choose.cache_clear()
