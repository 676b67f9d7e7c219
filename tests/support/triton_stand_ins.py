"""Running and compiling the Triton kernels without a GPU."""

import importlib.util
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from featpack.reader import dequantizer, fused
from featpack.reader.fused import launch

triton = pytest.importorskip("triton")


def _fresh_kernels(interpret):
    """A private copy of the kernels' module. Triton chooses between interpreter and compiler when it decorates."""
    spec = importlib.util.find_spec("featpack.reader.fused.kernels")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", str(int(interpret)))
        spec.loader.exec_module(module)
    return module


@cache
def _interpreted_kernels():
    return _fresh_kernels(interpret=True)


@contextmanager
def interpreted():
    """The CPU stands in for a CUDA device, and Triton's interpreter runs the kernels.

    A load or store outside the tensors passed to the kernel fails the test.
    """
    from triton.runtime import interpreter

    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, run = builder.create_masked_load, builder.create_masked_store, executor.__call__
    tensors = []

    def check_bounds(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        inside = np.zeros(addresses.shape, bool)
        for tensor in tensors:
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            inside |= (addresses >= tensor.data_ptr()) & (addresses <= tensor.data_ptr() + last * tensor.itemsize)
        if not inside.all():
            pytest.fail("the kernel reached outside its arguments")

    def checked_load(self, pointers, mask, *others):
        check_bounds(pointers, mask)
        return load(self, pointers, mask, *others)

    def checked_store(self, pointers, value, mask, *others):
        check_bounds(pointers, mask)
        return store(self, pointers, value, mask, *others)

    def recorded_run(self, *arguments, **named):
        tensors[:] = [each for each in (*arguments, *named.values()) if hasattr(each, "data_ptr")]
        with np.errstate(all="ignore"):
            return run(self, *arguments, **named)

    def round_to_bfloat16(values, *_):
        return values.astype(ml_dtypes.bfloat16).view(np.uint16)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "load_kernels", _interpreted_kernels)
        patch.setattr(fused, "runs_on", lambda device: device.type == "cpu")
        patch.setattr(dequantizer, "_in_plain_memory", lambda packed: False)
        patch.setattr(builder, "create_masked_load", checked_load)
        patch.setattr(builder, "create_masked_store", checked_store)
        patch.setattr(executor, "__call__", recorded_run)
        # The interpreter truncates to bfloat16, where the compiled kernel rounds to nearest.
        patch.setattr(interpreter, "_convert_float", round_to_bfloat16)
        yield


@contextmanager
def compiled_for(capability):
    """Each launch compiles its kernel for this compute capability, and runs nothing. Yields the compiled kernels."""
    from triton.backends.compiler import GPUTarget

    kernels, compiled = _fresh_kernels(interpret=False), []
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    class CompileOnly:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *arguments, **named: compiled.append(self.kernel.warmup(*arguments, grid=grid, **named))

    stand_in = SimpleNamespace(
        decode_features=CompileOnly(kernels.decode_features), decode_coordinates=CompileOnly(kernels.decode_coordinates)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(launch, "load_kernels", lambda: stand_in)
        yield compiled
