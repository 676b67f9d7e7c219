import pytest

from operations_support import day, save


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "in", day(1))
