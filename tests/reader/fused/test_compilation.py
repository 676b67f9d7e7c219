"""The kernels compile for real GPUs, with the arguments and options of real launches."""

import re

import numpy as np
import pytest
import torch

from featpack.reader.fused.launch import FusedDecoder
from support.codecs import affine, codec_of, random_rows, rotated_codec, scalar_codec
from support.triton_stand_ins import compiled_for

CPU = torch.device("cpu")
PLAIN = codec_of(affine(np.random.default_rng(0), range(128), 4))
ROUNDING = {torch.float32: "", torch.float16: "cvt.rn.f16", torch.bfloat16: "cvt.rn.bf16"}


@pytest.fixture(autouse=True)
def empty_triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def compile_launches(capability, codec, dtype, gather):
    rows, flag = (torch.arange(3), torch.ones(1, dtype=torch.int32)) if gather else (None, None)
    with compiled_for(capability) as kernels:
        decoder = FusedDecoder(codec, np.zeros(codec.width, np.float32) if gather else None, CPU)
        decoder(torch.from_numpy(random_rows(codec, 3)), rows, dtype, flag)
    for kernel in kernels:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert not re.search(r"\bFFMA|\.FTZ", kernel.asm["sass"]) and "FMUL" in kernel.asm["sass"]
    assert ROUNDING[dtype] in kernels[-1].asm["ptx"]
    return kernels


@pytest.mark.parametrize("capability", [80, 90])
def test_affine_decoding_compiles_unfused_with_vector_stores(capability):
    (kernel,) = compile_launches(capability, PLAIN, torch.float32, gather=True)
    assert "st.global.v4" in kernel.asm["ptx"] and kernel.metadata.shared == 0


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("gather", [False, True])
def test_every_form_compiles_unfused(capability, dtype, gather):
    assert len(compile_launches(capability, scalar_codec(), dtype, gather)) == 1
    assert len(compile_launches(capability, rotated_codec(), dtype, gather)) == 2


def test_no_batch_size_or_alignment_needs_another_compilation():
    """Otherwise a call could run code that the self-check has not run."""
    packed, rows = torch.from_numpy(random_rows(PLAIN, 64)), torch.arange(64)
    unaligned = torch.zeros((17, 67), dtype=torch.uint8)[:, 3:]
    huge = packed[:1].expand(2**32, -1)
    with compiled_for(90) as kernels:
        decoder = FusedDecoder(PLAIN, None, CPU)
        for matrix, index in (packed, rows), (packed[:1], rows[:1]), (unaligned, rows[1:8]), (huge, rows):
            decoder(matrix, index, torch.float32)
    assert len(kernels) == 4 and len({kernel.hash for kernel in kernels}) == 1
