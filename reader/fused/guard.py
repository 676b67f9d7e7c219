"""Decides whether a call may use the kernels: only once they have compiled and passed their self-check."""

import os
import sys
import warnings

import numpy as np
import torch

from ...quantization import Codec
from .launch import FusedDecoder
from .selfcheck import Reference, self_check
from .tables import supports


def runs_on(device: torch.device) -> bool:
    """Whether the kernels are meant for this device, and `FEATPACK_TRITON=0` has not turned them off."""
    return device.type == "cuda" and os.environ.get("FEATPACK_TRITON") != "0"


def is_eager(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read the tensor's memory: it is a plain tensor, and nothing is recording operations."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(tensor) is torch.Tensor and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


class GuardedDecoder:
    """A codec's `FusedDecoder` on each device. The first failure on a device warns, and turns it off there.

    Args:
        codec: Any codec. One with a form that the kernels lack is declined without a warning.
        fill: float32 `[width]` to replace NaN, or None.
    """

    def __init__(self, codec: Codec, fill: np.ndarray | None) -> None:
        self._codec, self._fill, self._supported = codec, fill, supports(codec)
        self._decoders: dict[torch.device, FusedDecoder] = {}
        self._failed: set[torch.device] = set()
        self._checked: set[tuple[object, ...]] = set()

    def available(self, device: torch.device) -> bool:
        """Whether the kernels know the codec's forms, and have not failed on this device."""
        return self._supported and device not in self._failed

    def decode(
        self,
        packed: torch.Tensor,
        rows: torch.Tensor | None,
        dtype: torch.dtype,
        reference: Reference,
        all_in_range: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """Call the `FusedDecoder` of the device that holds `rows`, or `packed` if there are none.

        Args:
            reference: The torch decoder, for the self-check. `FusedDecoder.__call__` describes the other arguments.

        Returns:
            The decoded rows, or None if the caller must use torch operations.
        """
        device = packed.device if rows is None else rows.device
        # A dispatch mode, such as that of `make_fx`, would not see the launch.
        if not self.available(device) or not packed.shape[0] or torch._C._len_torch_dispatch_stack():
            return None
        flagged = all_in_range is not None
        variant = device, packed.device, None if rows is None else rows.dtype, dtype, flagged
        if variant not in self._checked:
            if _is_capturing(device):  # The self-check waits for the device, which a CUDA graph's capture forbids.
                return None
            try:
                if device not in self._decoders:
                    self._decoders[device] = FusedDecoder(self._codec, self._fill, device)
                self_check(self._decoders[device], self._codec, reference, packed, rows, dtype, flagged)
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's import, compiler and launcher raise many types.
                self._failed.add(device)
                warnings.warn(self._failure_message(error, device, dtype), RuntimeWarning, stacklevel=2)
                return None
            self._checked.add(variant)
        return self._decoders[device](packed, rows, dtype, all_in_range)

    def _failure_message(self, error: BaseException, device: torch.device, dtype: torch.dtype) -> str:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            problem = "Triton is not installed. Install the release that your torch requires"
        else:
            while error.__cause__ is not None:  # Triton's outer errors only quote the source.
                error = error.__cause__
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
            triton_version = getattr(sys.modules.get("triton"), "__version__", "unknown")
            problem = (
                f"its Triton kernel failed the self-check for {self._codec!r} and {dtype} ({name}, "
                f"torch {torch.__version__}, Triton {triton_version}).\n{type(error).__name__}: {error}\n"
                "Please report this"
            )
        return (
            f"featpack decodes on {device} with slower torch operations, because {problem}, "
            "or set FEATPACK_TRITON=0 to use torch operations without this warning."
        )


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
