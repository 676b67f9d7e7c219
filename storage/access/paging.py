"""Advice to the kernel on how mapped files are read. It changes what is read from disk and when, never a value.

By default a page fault reads hundreds of kilobytes around its page, and the next fault waits for it. So files are
mapped without readahead, and a gather that finds pages missing requests all of its pages at once. Only Linux is
advised.
"""

import mmap
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba.core import cgutils, types

from ...quantization.kernels.jit import I32, I64, frozen, intrinsic, kernel, touch

if sys.platform == "linux":
    import resource

PAGE = mmap.PAGESIZE
_IS_LINUX = sys.platform == "linux"
_MADV_NORMAL, _MADV_RANDOM, _MADV_WILLNEED = 0, 1, 3
_CLOCK_MONOTONIC = 1
# Linux cuts each request to the device's readahead size, which is this by default.
_REQUEST_BYTES = 2**17
# A gather larger than memory would evict its first pages before it read them.
_MAX_UNREAD_BYTES = 2**27
# A gather whose sample is all in memory has few missing pages, and waits for each of them in turn.
_SAMPLE_EVERY, _GROUP_SIZE, _MAX_GROUPS = 256, 4, 16
_STALL_NANOSECONDS = 4000  # Several times what a group takes from memory, and less than one read from any disk.
_thread = threading.local()


def map_whole(path: str, on_open: Callable[[int], None] | None = None) -> pa.Buffer:
    """Map a file and read only its first page. `on_open` gets the descriptor, which does not stay open."""
    with pa.memory_map(path) as file:
        if on_open:
            on_open(file.fileno())
        # Arrow would start reading from disk all that is asked for. The first byte keeps the whole mapping alive.
        first_byte = file.read_buffer(1)
        return pa.foreign_buffer(first_byte.address, file.size(), first_byte)


def set_readahead(memory: pa.Buffer, enabled: bool) -> None:
    """Choose whether a fault in a mapping also reads the pages around it."""
    if _IS_LINUX:
        _advise(memory.address, memory.size, _MADV_NORMAL if enabled else _MADV_RANDOM)


def is_cold(addresses: np.ndarray, size: int) -> bool:
    """Whether a sample of the mapped values of `size` bytes at `addresses` had to be read from disk.

    It counts page faults, since `mincore` reports every page as present for a file that the user may not write.
    Asking for the count costs a tenth of a small gather, so only a sample that was slow does. Any major fault since
    the last count makes that sample cold, which at worst costs one needless request.
    """
    if not (_IS_LINUX and _sample_stalls(addresses, size, True)):
        return False
    counted = getattr(_thread, "faults", None)
    if (faults := major_faults()) == counted:  # The page was cached, and only had to be mapped. Try the others.
        _sample_stalls(addresses, size, False)
        faults = major_faults()
    _thread.faults = faults
    return faults != counted


def major_faults() -> int:
    """How many page faults of this thread have waited for a disk."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt if _IS_LINUX else 0


def values_per_request(size: int) -> int:
    """How many scattered values of `size` bytes to request before reading them."""
    return max(_MAX_UNREAD_BYTES // (size + PAGE), 1)


def request_slices(count: int, size: int) -> list[slice]:
    """`count` values of `size` bytes, in parts of `values_per_request`."""
    step = values_per_request(size)
    return [slice(start, start + step) for start in range(0, count, step)]


def request_pages(addresses: np.ndarray, sizes: np.ndarray | int) -> None:
    """Start reading from disk the pages of the `sizes` bytes at each of the int64 `addresses`."""
    if _IS_LINUX:
        order = np.argsort(addresses)
        _request_ranges(frozen(addresses[order]), frozen((addresses + sizes)[order]))


def request_in_background(addresses: np.ndarray, size: int, owner: object) -> None:
    """`request_pages` on a thread, since it blocks while the disk's queue is full. `owner` keeps the memory mapped."""

    def request(_owner: object) -> None:
        request_pages(addresses, size)

    request_pages(addresses[:0], size)  # Loads the kernel here: a fork must not find numba's lock held by the thread.
    threading.Thread(target=request, args=(owner,), name="featpack-prefetch").start()


def request_buffers(arrays: Iterable[pa.Array]) -> None:
    """Start reading from disk the whole of these mapped arrays."""
    for array in arrays if _IS_LINUX else []:
        if pa.types.is_dictionary(array.type):
            request_buffers([array.dictionary])
        for buffer in array.buffers():
            if buffer is not None:
                _request_range(buffer.address, buffer.address + buffer.size)


def _call_libc(builder: Any, name: str, arguments: list[Any]) -> None:
    function_type = ir.FunctionType(I32, [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@intrinsic
def _madvise(_: Any, address: Any, size: Any, advice: Any) -> Any:
    """A failure is ignored: the pages are then read when they are used."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _call_libc(builder, "madvise", [args[0], args[1], builder.trunc(args[2], I32)])

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _nanoseconds(_: Any) -> Any:
    """The monotonic clock, which takes no system call."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        timespec = cgutils.alloca_once(builder, I64, 2)
        _call_libc(builder, "clock_gettime", [I32(_CLOCK_MONOTONIC), timespec])
        seconds, nanoseconds = (builder.load(builder.gep(timespec, [I32(word)])) for word in range(2))
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64(), generate


@kernel
def _advise(address: int, size: int, advice: int) -> None:
    _madvise(address - address % PAGE, size + address % PAGE, advice)


@kernel
def _request_range(start: int, stop: int) -> None:
    for first in range(start - start % PAGE, stop if start < stop else 0, _REQUEST_BYTES):
        _madvise(first, min(stop - first, _REQUEST_BYTES), _MADV_WILLNEED)


@kernel
def _request_ranges(starts: np.ndarray, stops: np.ndarray) -> None:
    """`starts` ascends. Ranges on the same or adjacent pages make one request."""
    start = stop = 0
    for i in range(len(starts)):
        if starts[i] // PAGE > (stop - 1) // PAGE + 1:
            _request_range(start, stop)
            start = starts[i]
        stop = max(stop, stops[i])
    _request_range(start, stop)


@kernel
def _sample_stalls(addresses: np.ndarray, size: int, stop_early: bool) -> bool:
    """Load a sample of the values, and tell whether a group of loads took as long as a page fault."""
    count = len(addresses)
    if count == 0 or size == 0:
        return False
    # Values within one page gain nothing from advice. Those that start a page are sampled, so that a scan is noticed.
    if count * size < PAGE and (addresses[0] - 1) // PAGE == (addresses[-1] + size - 1) // PAGE:
        return False
    groups = min(count // (_GROUP_SIZE * _SAMPLE_EVERY) + 1, _MAX_GROUPS)
    stalled, start = False, _nanoseconds()
    for group in range(groups):
        for sample in range(group, groups * _GROUP_SIZE, groups):  # Each group is spread over the whole gather.
            touch(addresses[count - 1 - sample * count // (groups * _GROUP_SIZE)] + size - 1)
        stop = _nanoseconds()
        stalled, start = stalled or stop - start > _STALL_NANOSECONDS, stop
        if stalled and stop_early:
            break
    return stalled
