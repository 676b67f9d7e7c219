"""A vocabulary's codes, and the values that each kind accepts."""

import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

from featpack.quantization import DataError
from featpack.storage import Vocabulary
from featpack.storage.categories.column import Categorical
from featpack.storage.categories.values import VALUE_TYPES


def vocabulary(kind, values):
    return Vocabulary(Categorical("c", kind), pa.array(values, VALUE_TYPES[kind]), np.ones(len(values) + 2, int))


def test_it_reads_like_a_list():
    countries = pickle.loads(pickle.dumps(vocabulary("string", ["jp", "", "us"])))
    assert list(countries) == countries[:] == [None, None, "jp", "", "us"] and len(countries) == 5
    assert countries[2] == countries[np.int8(2)] == countries[torch.tensor(2)] == "jp"
    assert countries[torch.tensor([[4, 0], [1, 3]])] == [["us", None], [None, ""]]
    assert countries.index("us") == 4 and "jp" in countries and "j" not in countries and 1.5 not in countries
    with pytest.raises(ValueError, match="not in the vocabulary"):
        countries.index("de")
    for code in (5, -1):
        with pytest.raises(IndexError):
            countries[code]
    with pytest.raises(TypeError, match="use index"):
        countries["jp"]


def test_many_values_find_their_codes():
    values = [f"{number:x}" for number in range(70_000)]
    many = vocabulary("string", values)
    np.testing.assert_array_equal(many.encode([*values, "g", None]), [*range(2, 70_002), 1, 0])
    assert many.field.type == pa.int32()
    assert [vocabulary("integer", range(size)).field.type for size in (126, 127)] == [pa.int8(), pa.int16()]


@pytest.mark.parametrize(
    ("kind", "known", "given", "codes"),
    [
        ("string", ["7", "007"], [7, None, 8], [2, 0, 1]),
        ("string", ["7", "007"], [7.0, float("nan")], [2, 0]),
        ("string", ["7", "007"], [b"007"], [3]),
        ("string", ["a"], pa.array(["b", "a", None]).dictionary_encode(), [1, 2, 0]),
        ("string", ["a"], pa.array(["a"], pa.string_view()), [2]),
        ("bytes", [b"\xff", b"ab"], ["ab"], [3]),
        ("bytes", [b"\xff", b"ab"], pa.array([b"\xff"], pa.binary(1)), [2]),
        ("integer", [-7, 2**62], ["-7", "-7.0", None, str(2**62), "5"], [2, 2, 0, 3, 1]),
        ("integer", [7], [Decimal("7.000")], [2]),
        ("integer", [7], np.array([7, 8], np.uint64), [2, 1]),
        ("integer", [7], np.array([7, np.nan], np.float16), [2, 0]),
        ("unsigned", [2**64 - 1, 3], [2**64 - 1, 3], [2, 3]),
        ("unsigned", [2**64 - 1, 3], [3, None], [3, 0]),
        ("unsigned", [2**64 - 1, 3], [str(2**64 - 1)], [2]),
        ("boolean", [True], [False, True, None], [1, 2, 0]),
        ("boolean", [True], ["True", "false"], [2, 1]),
    ],
)
def test_other_forms_of_a_value_get_its_code(kind, known, given, codes):
    assert vocabulary(kind, known).encode(given).tolist() == codes


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("integer", [1.0, 1.5], "1.5 is not an exact integer"),
        ("integer", np.array([2.0**25], np.float32), "not an exact integer"),
        ("integer", ["007"], "'007' is not an integer"),
        ("integer", [2**63], "beyond the 64-bit type"),
        ("integer", [str(2**63)], "beyond the 64-bit type"),
        ("unsigned", [-1], "beyond the 64-bit type"),
        ("integer", [True], "of the kind integer"),
        ("string", [True], "of the kind string"),
        ("string", [b"\xff"], "not UTF-8"),
        ("string", [["a"]], "one category in each row"),
        ("boolean", [1], "of the kind boolean"),
        ("boolean", ["yes"], "neither true nor false"),
    ],
)
def test_a_value_of_another_kind_is_refused(kind, given, message):
    with pytest.raises(DataError, match=message):
        vocabulary(kind, []).encode(given)
