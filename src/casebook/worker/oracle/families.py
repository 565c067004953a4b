"""Sorts torch's operators into families by name. It imports no torch, so both ends of the link can use it."""

from __future__ import annotations

import re

_NO_ARITHMETIC = re.compile(
    r"(new_)?empty\w*|resize\w*|set|_local_scalar_dense|record_stream|_unsafe_view|lift\w*|_?pin_memory|is_\w+|sym_\w+"
    r"|_assert\w*|_has_\w+|_use_\w+|_fused_sdp_choice|equal|allclose|item|size|stride|dim|numel|result_type"
    r"|_linalg_check_errors|_efficientzerotensor|_new_zeros_with_same_feature_meta|(un)?squeeze|t|transpose|detach"
    r"|as_strided\w*|unsafe_(split|chunk)\w*|_cudnn_rnn_flatten_weight|_cudnn_init_dropout_state|_nnpack_available"
)

PRODUCTS_OF_TWO_MATRICES = "mm|addmm|bmm|baddbmm|_addmm_activation|matmul"
_MATRIX_PRODUCT = re.compile(f"{PRODUCTS_OF_TWO_MATRICES}|addbmm|linear|mv|addmv|dot|_grouped_mm")
# A GPU's kernels for narrow types keep these in fp32.
STATISTICS = ("mean", "rstd", "save_mean", "save_invstd", "save_var")
ATTENTION = r"_?scaled_dot_product\w*attention\w*"
RECURRENT = r"\w*rnn\w*|lstm|gru"


def family_of(name: str) -> str:
    """What an operator shares with its overloads, its in-place form and the function of the same name."""
    word = name.split(".")[1 if name.startswith("aten.") else -1]
    return word.strip("_") if word.endswith("__") else word.rstrip("_")


def does_arithmetic(family: str) -> bool:
    return not _NO_ARITHMETIC.fullmatch(family)


def is_matrix_product(family: str) -> bool:
    """Whether it hands its work to a BLAS library."""
    return bool(_MATRIX_PRODUCT.fullmatch(family))


def is_plain_product(family: str) -> bool:
    """Whether it is a matrix product that rounds only once, with no activation or second sum after it."""
    return is_matrix_product(family) and family not in ("_addmm_activation", "addbmm")


def is_attention_backward(family: str) -> bool:
    return family.endswith("_backward") and bool(re.fullmatch(ATTENTION, family))
