import ml_dtypes
import numpy as np
import pytest

from hlofuse.hlo.reference.tolerance import mismatch


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (np.float32([1.00001, np.nan, np.inf]), np.float32([1, np.nan, np.inf])),
        (np.float32([1, 1, 1e-6]), np.float32([1, 1, 0])),
        (np.float32([1e-40]), np.float32([0])),
        (np.array([1.0078125], ml_dtypes.bfloat16), np.array([1], ml_dtypes.bfloat16)),
        (np.complex64([1 + 1e-6j]), np.complex64([1])),
        (np.zeros((0, 3)), np.zeros((0, 3))),
        (np.float32(2), np.float32(2)),
    ],
)
def test_rounding_is_forgiven(got, want):
    assert mismatch(got, want) is None


@pytest.mark.parametrize(
    ("got", "want", "words"),
    [
        (np.float32([1, 1.01]), np.float32([1, 1]), "1 of 2 float32 elements differ; at [1]"),
        (np.float64([1.00001]), np.float64([1]), "got 1.00001, want 1.0"),
        (np.float32([1e30, 1, 2]), np.float32([1e30, 1, 1]), "at [2]"),
        (np.float32([np.nan]), np.float32([1]), "got nan"),
        (np.float32([1]), np.float32([np.nan]), "want nan"),
        (np.float32([-np.inf]), np.float32([np.inf]), "want inf"),
        (np.int64([2**60 + 1]), np.int64([2**60]), "differ"),
        (np.zeros(2, np.float32), np.zeros(2), "got float32[2], want float64[2]"),
        ([np.zeros(1), np.zeros(2)], [np.zeros(1), np.zeros(3)], "result 1"),
        ([], [np.zeros(1)], "got 0 results, want 1"),
    ],
)
def test_a_difference_is_described(got, want, words):
    assert words in mismatch(got, want)
