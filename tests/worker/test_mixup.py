import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blas_calls import call_blas, open_blas
from casebook.worker.mixup import name_mixup

draw = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize(
    ("compute", "name"),
    [
        (lambda left, right: left @ right, "no mix-up: C = L·R"),
        (lambda left, right: right @ left, "swapped: C = R·L"),
        (lambda left, right: (left @ right).T, "transposed result: C = (L·R)ᵀ"),
        (lambda left, right: left.T @ right, "transposed: C = Lᵀ·R"),
        (lambda left, right: left @ right.T, "transposed: C = L·Rᵀ"),
        (lambda left, right: right.T @ left, "swapped and transposed: C = Rᵀ·L"),
        (lambda left, right: left @ right * 1.1, None),
        (lambda left, right: left * 0, None),
        (lambda left, right: left * np.nan, None),
    ],
)
def test_square_mixups_are_named_and_other_faults_are_not(compute, name, dtype):
    left, right = draw.normal(size=(2, 24, 24)).astype(dtype)
    assert name_mixup(left, right, compute(left, right)) == name


def test_one_wrong_value_far_from_the_corner_is_no_mixup():
    left, right = draw.normal(size=(2, 24, 24))
    result = right @ left
    result[20, 20] += 1
    assert name_mixup(left, right, result) is None


def test_row_major_arrays_of_three_sizes_given_to_the_real_blas():
    left, right, result = draw.normal(size=(5, 7)), draw.normal(size=(7, 9)), np.zeros((5, 9))
    call_blas(open_blas("cpu"), "dgemm", "N", "N", 5, 9, 7, 1.0, left, 5, right, 7, 0.0, result, 5)
    assert name_mixup(left, right, result) == "row-major and column-major confused in L and R and C"


@given(st.sampled_from("LRC"), st.integers(1, 9), st.tuples(*[st.integers(3, 12)] * 3))
def test_a_slice_passed_to_the_real_blas_with_its_own_height(which, padding, sizes):
    m, k, n = sizes
    shapes = {"L": (m, k), "R": (k, n), "C": (m, n)}
    left, right, result = (
        np.asfortranarray(draw.normal(size=(rows + padding * (name == which), columns)))[:rows]
        for name, (rows, columns) in shapes.items()
    )
    call_blas(open_blas("cpu"), "dgemm", "N", "N", m, n, k, 1.0, left, m, right, k, 0.0, result, m)
    height = shapes[which][0]
    assert (
        name_mixup(left, right, result)
        == f"wrong leading dimension for {which}: {height} in place of {height + padding}"
    )


def test_a_leading_dimension_that_runs_past_the_array():
    memory, right = draw.normal(size=200), draw.normal(size=(6, 7))
    result = memory[:64].reshape(8, 8)[:, :6] @ right
    assert name_mixup(memory[:48].reshape(8, 6), right, result) == "wrong leading dimension for L: 8 in place of 6"


def test_lists_of_whole_numbers_are_matrices_too():
    assert name_mixup([[1, 2], [3, 4]], [[0, 1], [1, 0]], [[3, 4], [1, 2]]) == "swapped: C = R·L"
    with pytest.raises(ValueError, match="matrices that fit"):
        name_mixup(np.ones((2, 3)), np.ones((2, 3)), np.ones((2, 3)))
