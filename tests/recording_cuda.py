"""A stand-in for `torch.cuda` that records which device and stream each piece of work would use.

It shows logic, not hardware. Tensors stay in host memory and every op runs at once, so results are real, and
autograd, gloo and MPI work. Inside the block, a tensor that was made on "cuda" or moved there says that it is
there, and so does whatever is computed from it. Packed tensors use the "torch" backend.

    with recording_cuda(devices=2) as cuda:
        x = torch.ones(4, device="cuda:1")
        with torch.cuda.stream(torch.cuda.Stream("cuda:1")):
            y = x + 1
    assert cuda.named("add")[0].stream != cuda.named("ones")[0].stream
    assert cuda.races  # The second stream did not wait for the first.

As on CUDA, each thread starts on device 0 and on each device's default stream. Threads that start inside the
block are covered. `cuda.calls` has a `Call` for each of these:

    an ATen or c10d op on a GPU tensor    its name, such as "add", "copy_", "_to_copy" or "allreduce_"
    page-locked memory is allocated       "pin"
    Tensor.record_stream                  "record_stream", with the stream that it was given
    events                                "Event.record", "Event.query", "Event.synchronize"
    streams                               "Stream.wait_event", "Stream.synchronize"
    devices                               "set_device", "synchronize"
    anything else, such as an MPI call    the name that the test gives to `cuda.note`

Gloo takes these tensors for the CPU tensors that they are. NCCL, Triton, `torch.compile`, other
dispatch modes and most of `torch.accelerator` do not work. To use it on a rank, open the block in the rank.
"""

import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import sparsetensor as st
from sparsetensor.base import staging
from sparsetensor.compat import torch_private

_Base = torch._C.TensorBase
_HOST = torch.device("cpu")


class Call(NamedTuple):
    """One recorded call.

    Attributes:
        name: what was called.
        thread: the name of the thread that called it.
        current_device: that thread's current device.
        stream: the stream that it concerns, or None. `stream.device` is the device that does the work.
        nbytes: the size of its first tensor, or 0.
    """

    name: str
    thread: str
    current_device: torch.device
    stream: "Stream | None"
    nbytes: int


def _memory(tensor):
    """Return what is known of the memory under a tensor, or under a SparseTensor's or DTensor's values."""
    inner = tensor._packed.values if hasattr(tensor, "_packed") else getattr(tensor, "_local_tensor", None)
    if inner is not None:
        return _memory(inner)
    with torch._C.DisableTorchFunction():
        known = vars(_Base.untyped_storage(tensor)) if tensor.layout == torch.strided else {}
    return known.setdefault("recorded", SimpleNamespace(gpu=None, pinned=False, written=None))


def _gpu(device=None):
    """Return the CUDA device that an index, a name or None stands for on this thread."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = _thread.index if index is None else index
    if not 0 <= index < _active.devices:
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    return torch.device("cuda", index)


class Stream:
    """A stream. `seen` counts, for each stream, the ops that are known to come before this one's next."""

    def __init__(self, device=None, priority=0):
        self.device, self.seen, self.recording = _gpu(device), Counter(), _active

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _active.note("Stream.wait_event", stream=self)
        self.seen = self.seen | event.seen

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        _active.wait_on_host("Stream.synchronize", self, self.seen)


class Event:
    """An event. It has passed whenever the host asks."""

    def __init__(self, enable_timing=False, blocking=False):
        self.stream, self.seen = None, Counter()

    def record(self, stream=None):
        self.stream = stream or _current_stream()
        self.seen = self.stream.seen.copy()
        _active.note("Event.record", stream=self.stream)

    def wait(self, stream=None):
        (stream or _current_stream()).wait_event(self)

    def query(self):
        _active.wait_on_host("Event.query", self.stream, self.seen)
        return True

    def synchronize(self):
        _active.wait_on_host("Event.synchronize", self.stream, self.seen)

    def elapsed_time(self, end):
        return 0.0


class Recording:
    """What `recording_cuda` has seen.

    Attributes:
        calls: every `Call`, in order.
        races: the calls that used memory which another stream had written, with no wait in between.
    """

    def __init__(self, devices):
        self.devices, self.calls, self.races = devices, [], []
        self.default_streams, self._host_has_seen, self._lock = {}, Counter(), threading.RLock()

    def named(self, *names):
        """Return the calls that have one of these names."""
        return [call for call in self.calls if call.name in names]

    def note(self, name, tensor=None, *, stream=None):
        """Record a call of this thread, and return it. For a GPU tensor, the stream is the current one."""
        if stream is None and tensor is not None and tensor.is_cuda:
            stream = _current_stream(tensor.device)
        nbytes = 0 if tensor is None or tensor.layout != torch.strided else tensor.nbytes
        self.calls.append(call := Call(name, threading.current_thread().name, _gpu(), stream, nbytes))
        return call

    def is_written(self, tensor, stream=None):
        """Return whether the last write to the tensor is known to have ended, to the host or to `stream`."""
        writer, count = _memory(tensor).written or (None, 0)
        if writer is None or writer.recording is not self:  # An interned pattern may outlive its block.
            return True
        return count <= max(self._host_has_seen[writer], stream.seen[writer] if stream else 0)

    def wait_on_host(self, name, stream, seen):
        with self._lock:
            self.note(name, stream=stream)
            self._host_has_seen |= seen

    def queue(self, name, device, used, written):
        """Record work on the device's current stream, which uses some tensors and writes to some."""
        with self._lock:
            stream = _current_stream(device)
            call = self.note(name, next(iter([*used, *written]), None), stream=stream)
            if not all(self.is_written(tensor, stream) for tensor in used):
                self.races.append(call)
            stream.seen[stream] += 1
            for tensor in written:
                _memory(tensor).written = stream, stream.seen[stream]


class _Thread(threading.local):
    def __init__(self):
        self.index, self.streams, self.moving = 0, {}, False


_active, _thread = None, _Thread()


def _default_stream(device=None):
    return _active.default_streams.setdefault(_gpu(device), Stream(device))


def _current_stream(device=None):
    return _thread.streams.get(_gpu(device)) or _default_stream(device)


def _set_device(device):
    _thread.index = _gpu(device).index
    _active.note("set_device")


@contextmanager
def _on_device(device):
    before, _thread.index = _thread.index, _gpu(device).index
    try:
        yield
    finally:
        _thread.index = before


@contextmanager
def _on_stream(stream):
    before, _thread.streams[stream.device] = _current_stream(stream.device), stream
    try:
        with _on_device(stream.device):
            yield
    finally:
        _thread.streams[stream.device] = before


def _tensors(tree):
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Ops(TorchDispatchMode):
    """Runs each op on the host, marks its results with their device, and records it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        if name == "to":  # Inside a rule, a move arrives whole.
            with self:
                return op.decompose(*args, **kwargs)
        used = _tensors((args, kwargs))
        source = next((tensor.device for tensor in used if tensor.is_cuda), None)
        if name == "_to_copy" and kwargs.get("device") == _HOST and not _thread.moving:
            kwargs["device"] = source or _HOST  # C++ says "cpu" where it means the tensor's own device.
        if subclasses := [kind for kind in types if kind is not torch.Tensor]:
            with self:
                return subclasses[0].__torch_dispatch__(op, types, args, kwargs)
        if name != "copy_" and len({tensor.device for tensor in used if tensor.is_cuda}) > 1:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        target, pinned = kwargs.get("device") or source or _HOST, kwargs.pop("pin_memory", None)
        gpu = _gpu(target) if target.type == "cuda" else None
        if gpu and "device" in kwargs:
            kwargs["device"] = _HOST
        result = op(*args, **kwargs)
        inputs = {id(_memory(tensor)) for tensor in used}
        new = [tensor for tensor in _tensors(result) if id(_memory(tensor)) not in inputs]
        for tensor in new:
            _memory(tensor).gpu, _memory(tensor).pinned = gpu, bool(pinned)
            if pinned:
                _active.note("pin", tensor)
        if (device := gpu or source) and not op.is_view and "empty" not in name:
            given = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
            changed = [given.get(a.name) for a in op._schema.arguments if a.alias_info]
            _active.queue(name, device, used, [*_tensors(changed), *new])
            copies = name in ("copy_", "_to_copy") and not all(t.is_cuda for t in [*used, *new])
            if name == "_local_scalar_dense" or (copies and not given.get("non_blocking")):
                _current_stream(device).synchronize()
        return result


def _to(tensor, *args, **kwargs):
    copy = kwargs.pop("copy", False)
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    device = _gpu(device) if device and device.type == "cuda" else device
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format}
    if device in (None, tensor.device):
        return _Base.to(tensor, copy=copy, **options)
    before, _thread.moving = _thread.moving, True
    try:
        return _Base.to(tensor, device, copy=True, **options)
    finally:
        _thread.moving = before


def _numpy(tensor, **options):
    if tensor.is_cuda:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    return _Base.numpy(tensor, **options)


def _make_wrapper(*args, device=None, **kwargs):
    on_gpu = device is not None and torch.device(device).type == "cuda"
    return _Base._make_wrapper_subclass(*args, device=_HOST if on_gpu else device, **kwargs)


def _tensor_members():
    return {
        "device": property(lambda t: _memory(t).gpu or _Base.device.__get__(t)),
        "is_cuda": property(lambda t: _memory(t).gpu is not None),
        "is_cpu": property(lambda t: t.device.type == "cpu"),
        "to": _to,
        "cpu": lambda t: _to(t, _HOST),
        "cuda": lambda t, device=None, non_blocking=False: _to(t, _gpu(device), non_blocking=non_blocking),
        "numpy": _numpy,
        "tolist": lambda t: _Base.tolist(t.cpu()),
        "is_pinned": lambda t: _memory(t).pinned,
        "pin_memory": lambda t: torch.empty_like(t, pin_memory=True).copy_(t),
        "record_stream": lambda t, stream: _active.note("record_stream", t, stream=stream) and None,
        "_make_wrapper_subclass": staticmethod(_make_wrapper),
    }


def _cuda_members(devices):
    def synchronize(device=None):
        streams = {call.stream for call in _active.calls if call.stream}
        seen = Counter({stream: stream.seen[stream] for stream in streams if stream.device == _gpu(device)})
        _active.wait_on_host("synchronize", None, seen)

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: devices,
        "current_device": lambda: _thread.index,
        "set_device": _set_device,
        "device": lambda device: nullcontext() if device == -1 else _on_device(device),
        "device_of": lambda tensor: _on_device(tensor.device) if tensor.is_cuda else nullcontext(),
        "get_device_properties": lambda device=None: SimpleNamespace(uuid=f"GPU-{_gpu(device).index}"),
        "Stream": Stream,
        "Event": Event,
        "stream": lambda stream: nullcontext() if stream is None else _on_stream(stream),
        "current_stream": _current_stream,
        "default_stream": _default_stream,
        "synchronize": synchronize,
        "manual_seed": lambda seed: None,
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device="cuda": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": lambda state, device="cuda": None,
    }


@contextmanager
def recording_cuda(devices=2):
    """Pretend, for the block, that this process sees this many GPUs, and yield the `Recording`."""
    start, make_tensor, make_generator = threading.Thread.start, torch.tensor, torch.Generator

    def start_covered(thread):
        def run(run=thread.run):
            with _Ops():
                run()

        thread.run = run
        start(thread)

    def tensor(data, *, device=None, requires_grad=False, **options):
        made = make_tensor(data, **options)
        return (made if device is None else made.to(device)).requires_grad_(requires_grad)

    class Generator(make_generator):
        def __new__(cls, device="cpu"):
            return make_generator()

    ours = [module for name, module in sys.modules.items() if name.startswith("sparsetensor.")]
    patches = [
        (sys.modules[__name__], {"_active": (recording := Recording(devices)), "_thread": _Thread()}),
        (torch.cuda, _cuda_members(devices)),
        (torch.accelerator, {"current_stream": _current_stream}),
        (torch.Tensor, _tensor_members()),
        (torch, {"tensor": tensor, "Generator": Generator}),
        # The library must not see the mode, or it would take the route that is meant for tracers.
        (torch_private, {"_count_modes": lambda: 0}),
        (threading.Thread, {"start": start_covered}),
        *((module, {"make_wrapper": _make_wrapper}) for module in ours if "make_wrapper" in vars(module)),
    ]
    with ExitStack() as stack:
        for owner, members in patches:
            stack.enter_context(mock.patch.multiple(owner, **members))
        staging._side_stream_of.cache_clear()
        stack.callback(staging._side_stream_of.cache_clear)
        with st.backend("torch"), _Ops():
            yield recording
