"""Two pretend GPUs under Triton's real C launcher. Needs gcc, and a process of its own.

"Device" memory is host memory. A stand-in libcuda hands each launch back to Python, which decodes
the raw parameters and gives them to the interpreter, so results are real.
"""

import contextlib
import ctypes
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
import triton.backends.nvidia
from triton.backends.compiler import GPUTarget

from tritensor._arrays import devices, exports
from tritensor._selection import using
from tritensor._triton import gpu, internals, targets

# What the driver says of every kernel.
REGISTERS = 96

SOURCE = """
typedef void (*handler)(unsigned *config, void *function, void **parameters);
handler on_launch;
int cuLaunchKernelEx(unsigned *config, void *function, void **parameters, void **extra) {
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}
int cuCtxGetCurrent(void **context) { *context = &on_launch; return 0; }
int cuPointerGetAttribute(unsigned long *result, int which, unsigned long pointer) { *result = pointer; return 0; }
"""


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


HANDLER = ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


class NullStream:
    """A GPU's queue, in seconds that only the test moves. Work starts once it is launched and the queue is empty."""

    def __init__(self):
        self.host_time = self.busy_until = 0.0
        self.capturing, self.events = False, 0

    def enqueue(self, seconds):
        """Gives the time at which the work ends."""
        self.busy_until = max(self.busy_until, self.host_time) + seconds
        return self.busy_until

    def catch_up(self):
        self.host_time = max(self.host_time, self.busy_until)


class NullEvent:
    """Refuses what the driver refuses, and has no way to wait."""

    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self, stream):
        assert not stream.capturing
        self._stream, self._time = stream, stream.enqueue(0)
        stream.events += 1

    def query(self):
        assert not self._stream.capturing
        return self._time <= self._stream.host_time

    def elapsed_time(self, end):
        assert all(event._is_timed and event.query() for event in (self, end))
        return (end._time - self._time) * 1000


class NullGpus:
    def __init__(self, folder, execute=True):
        self.current, self.launches, self.loaded, self._variants = 0, [], [], {}
        library = _build_libcuda(Path(folder))
        self._handler = HANDLER(self._on_launch)
        if execute:
            ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(self._handler, ctypes.c_void_p).value
        triton.knobs.nvidia.libcuda_path = str(folder)
        from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

        self.launcher_cls, self.utils = CudaLauncher, CudaUtils()
        self.utils.load_binary = self._load
        self.utils.unload_module = lambda module: None
        self.utils.get_device_properties = lambda device: {"max_shared_mem": 227 * 1024}
        triton.runtime.driver.set_active(self)

        compile_variant = targets.compile_variant

        def remembering(variant, target):
            compiled = compile_variant(variant, target)
            self._variants[compiled.kernel] = variant
            return compiled

        targets.compile_variant = remembering
        torch.cuda.device_count, torch.cuda.current_device, torch.cuda.device = (
            lambda: 2,
            self.get_current_device,
            self._on,
        )
        torch.cuda.get_device_name = lambda index: f"Null {index}"
        torch.cuda.get_device_properties = lambda index: SimpleNamespace(
            multi_processor_count=(132, 3)[index], max_threads_per_multi_processor=2048
        )
        devices.gpu_bytes = lambda count, device: torch.empty(count, dtype=torch.uint8)
        exports.dlpack_device = lambda device: (1, 0)

    @contextlib.contextmanager
    def host_as_gpu(self):
        """Sends host arrays to the launcher. CPU-only torch has no other way to give it a torch tensor."""
        with patch.object(gpu, "gpu_index", lambda device: 0), using(gpu.GpuExecutor()):
            yield

    @contextlib.contextmanager
    def timed_streams(self):
        """Gives torch events, and a current stream on each GPU."""
        streams = [NullStream(), NullStream()]
        with patch.multiple(
            torch.cuda,
            Event=NullEvent,
            current_stream=streams.__getitem__,
            is_initialized=lambda: True,
            is_current_stream_capturing=lambda: streams[self.current].capturing,
        ):
            yield streams

    def get_current_device(self):
        return self.current

    def get_current_stream(self, device):
        return 100 + device

    def get_current_target(self):
        return GPUTarget("cuda", (90, 80)[self.current], 32)

    @contextlib.contextmanager
    def _on(self, device):
        before, self.current = self.current, device
        try:
            yield
        finally:
            self.current = before

    def _load(self, name, binary, shared, device):
        self.loaded.append(SimpleNamespace(variant=self._variants.get(binary), device=device))
        return 1, len(self.loaded), REGISTERS, 0, 1024

    def _on_launch(self, config, function, parameters):
        kernel, config, slots = self.loaded[function - 1], config.contents, iter(range(1000))

        def decode(kind):
            if isinstance(kind, tuple):
                return tuple(map(decode, kind))
            return (
                {"i32": ctypes.c_int32, "fp64": ctypes.c_double}.get(kind, ctypes.c_int64)
                .from_address(parameters[next(slots)])
                .value
            )

        programs = self.programs = config.grid[0]
        internals.interpret_programs(
            kernel.variant, decode(kernel.variant.types), programs, range(programs), lambda *_: None
        )
        self.launches.append((self.current, kernel.device, config.stream))


def _build_libcuda(folder):
    driver = "".join(file.read_text() for file in Path(triton.backends.nvidia.__path__[0]).glob("driver.*"))
    names = {*re.findall(r"\bcu[A-Z]\w+", driver)} - {*re.findall(r"\bcu[A-Z]\w+", SOURCE)}
    stubs = "".join(
        f"int {name}{suffix}() {{ return 0; }}\n" for name in names for suffix in ("", "_v2") if "_v" not in name
    )
    library = folder / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=SOURCE + stubs, text=True, check=True)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
