import pytest
import torch

from featpack.reader.fused.launch import FusedDecoder


@pytest.fixture
def interpreter(monkeypatch):
    from support.triton_stand_ins import interpreted

    monkeypatch.delenv("FEATPACK_TRITON", raising=False)
    with interpreted():
        yield torch.device("cpu")


@pytest.fixture
def cuda(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    monkeypatch.delenv("FEATPACK_TRITON", raising=False)
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["interpreter", "cuda"])
def device(request):
    """Runs the test in Triton's interpreter, and again on a GPU if there is one."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def launches(monkeypatch):
    """The number of rows in each launch so far."""
    counts, launch = [], FusedDecoder._launch

    def counted(kernel, constants, out, *others):
        counts.append(len(out))
        launch(kernel, constants, out, *others)

    monkeypatch.setattr(FusedDecoder, "_launch", staticmethod(counted))
    return counts
