"""Loading and launching cubins through the CUDA driver, on torch's streams, in a few microseconds a call."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache

import torch

from . import nvrtc
from .device import card
from .params import Params

_MAX_DYNAMIC_SHARED_SIZE = 8  # CUfunction_attribute
_LAUNCH_CONFIG = struct.Struct("<7I4xQQI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, count
# CUlaunchAttribute for programmatic stream serialization: the kernel may start before the one ahead of it ends.
_OVERLAP = ctypes.create_string_buffer(struct.pack("<I4xi60x", 6, 1))
_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2}  # bytes -> CUtensorMapDataType, unsigned
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_COPY_NODE, _HOST_MEMORY = 1, 1  # CUgraphNodeType, CUmemorytype
_COPY_ENDS = struct.Struct("<32xI84xI76x")  # of CUDA_MEMCPY3D: the kinds of memory that are read and written


@cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        text = c_char_p()
        _cuda().cuGetErrorString(status, byref(text))
        kind = torch.OutOfMemoryError if status == 2 else RuntimeError
        raise kind(f"CUDA error {status} while {doing}: {(text.value or b'unknown').decode()}")


@cache
def _primary_context(index: int) -> c_void_p:
    torch.cuda.init()
    handle, context = c_int(), c_void_p()
    _check(_cuda().cuDeviceGet(byref(handle), index), "opening the device")
    _check(_cuda().cuDevicePrimaryCtxRetain(byref(context), handle), "opening the device")
    return context


@contextmanager
def _on_device(index: int) -> Iterator[None]:
    _check(_cuda().cuCtxPushCurrent_v2(_primary_context(index)), "selecting the device")
    try:
        yield
    finally:
        _cuda().cuCtxPopCurrent_v2(byref(c_void_p()))


@cache
def _module(text: str, turing: bool, index: int) -> c_void_p:
    major, minor = torch.cuda.get_device_capability(index)
    cubin = nvrtc.compile_cubin(f"#define TURING {turing:d}\n{text}", nvrtc.target(10 * major + minor))
    module = c_void_p()
    with _on_device(index):
        _check(_cuda().cuModuleLoadData(byref(module), cubin), "loading a kernel")
    return module


_precompiled: set[tuple[object, ...]] = set()


def precompile(texts: Iterable[str], device: torch.device) -> None:
    """Compile a kernel's tiles side by side, so that no later token count waits for the compiler."""
    if missing := {(text, card(device).sm < 80, device.index) for text in texts} - _precompiled:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda key: _module(*key), missing))
        _precompiled.update(missing)


class Function:
    """An `extern "C"` kernel of `text` whose one parameter is `Params`, compiled for and bound to one device.

    With `overlap` it may start, on Hopper and later, while the kernel before it is ending. It must then call
    `grid_dependency_wait()` before it touches global memory. Clusters are declared by `__cluster_dims__`.
    """

    def __init__(
        self, text: str, name: str, device: torch.device, threads: int, shared: int = 0, overlap: bool = False
    ) -> None:
        self.name, self.threads, self.shared, self._index = name, threads, shared, device.index
        self._attributes = (ctypes.addressof(_OVERLAP), 1) if overlap and card(device).sm >= 90 else (0, 0)
        self._function = c_void_p()
        module = _module(text, card(device).sm < 80, self._index)
        with _on_device(self._index):
            _check(_cuda().cuModuleGetFunction(byref(self._function), module, name.encode()), f"finding {name}")
            allowed = c_int()  # Functions of one text share their handle, so its limit may only ever rise
            _cuda().cuFuncGetAttribute(byref(allowed), _MAX_DYNAMIC_SHARED_SIZE, self._function)
            if shared > allowed.value:
                _check(_cuda().cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED_SIZE, shared), f"sizing {name}")

    def bind(self, blocks: int, params: Params) -> Callable[..., None]:
        """A function that takes the fields of `params` in order, and launches on the device's current stream."""
        index, function, pack, launch = self._index, self._function, params.pack, _cuda().cuLaunchKernelEx
        current_stream, current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice

        @lru_cache(maxsize=64)
        def configure(stream: int) -> bytes:
            return _LAUNCH_CONFIG.pack(blocks, 1, 1, self.threads, 1, 1, self.shared, stream, *self._attributes)

        def start(*fields: object) -> None:
            config, arguments = configure(current_stream(index)), byref(c_char_p(pack(*fields)))
            # A launch fails, harmlessly, on a thread that has not used the GPU yet and so has no context.
            if index != current_device() or launch(config, function, arguments, None):
                with _on_device(index):
                    _check(launch(config, function, arguments, None), f"launching {self.name}")

        return start

    def resident_clusters(self, cluster: int) -> int:
        """How many clusters of `cluster` blocks the device holds at once."""
        count = c_int()
        config = _LAUNCH_CONFIG.pack(cluster, 1, 1, self.threads, 1, 1, self.shared, 0, 0, 0)
        with _on_device(self._index):
            _check(_cuda().cuOccupancyMaxActiveClusters(byref(count), self._function, config), f"sizing {self.name}")
        return count.value


@lru_cache(maxsize=16384)
def tensor_map(
    index: int,
    address: int,
    element_bytes: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int = 128,
) -> bytes:
    """A 128-byte TMA descriptor on device `index`; reads outside `sizes` give zeros.

    `sizes` and `box` count elements, innermost first; `strides` are bytes, for all but the innermost dimension.
    It depends on these numbers alone, so a cached one stays right when the memory is reused or weights move.
    """
    rank = len(sizes)
    buffer = ctypes.create_string_buffer(128 + 63)
    start = -ctypes.addressof(buffer) % 64
    shape = (c_uint64 * rank)(*sizes), (c_uint64 * rank)(*strides), (c_uint32 * rank)(*box)
    steps = (c_uint32 * rank)(*[1] * rank)
    interleave, promote_256_bytes, fill_zeros = 0, 3, 0
    with _on_device(index):
        status = _cuda().cuTensorMapEncodeTiled(
            *(byref(buffer, start), _ELEMENT_TYPES[element_bytes], rank, c_void_p(address), *shape, steps),
            *(interleave, _SWIZZLES[swizzle], promote_256_bytes, fill_zeros),
        )
    _check(status, f"describing a tensor of sizes {sizes} and strides {strides}")
    return buffer.raw[start : start + 128]


def captured_host_copy(stream: int) -> bool:
    """Whether the graph that `stream` is capturing copies from or to the host's memory, which may be gone by then."""
    cuda, status, graph, count = _cuda(), c_int(), c_void_p(), ctypes.c_size_t()
    found = cuda.cuStreamGetCaptureInfo_v2(c_void_p(stream), byref(status), None, byref(graph), None, None)
    _check(found or cuda.cuGraphGetNodes(graph, None, byref(count)), "reading a graph")
    nodes, kind, copy = (c_void_p * count.value)(), c_int(), ctypes.create_string_buffer(_COPY_ENDS.size)
    if count.value:
        _check(cuda.cuGraphGetNodes(graph, nodes, byref(count)), "reading a graph")
    get_kind, into = cuda.cuGraphNodeGetType, byref(kind)
    for node in map(c_void_p, nodes):
        get_kind(node, into)
        if kind.value == _COPY_NODE:
            _check(cuda.cuGraphMemcpyNodeGetParams(node, copy), "reading a graph")
            if _HOST_MEMORY in _COPY_ENDS.unpack(copy.raw):
                return True
    return False


def trim_graph_memory(index: int) -> None:
    """Under cudaMallocAsync the driver keeps what graphs have allocated, until it is asked to let go."""
    handle = c_int()
    with _on_device(index):
        _check(_cuda().cuDeviceGet(byref(handle), index), "opening the device")
        _check(_cuda().cuDeviceGraphMemTrim(handle), "freeing the memory of graphs")
