"""A call is distinct under each setting that can choose its kernel, and its replay carries that setting."""

import operator
import os

import pytest
import torch

from casebook.worker.replay.settings import Settings

FLAGS = ["cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "miopen.immediate", "mkldnn.enabled"]
FLAGS += ["cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_fp16_accumulation"]


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_changes_the_key_until_it_is_put_back(flag):
    settings, (holder, _, name) = Settings(), flag.rpartition(".")
    before, flipped = settings.key(), not operator.attrgetter(flag)(torch.backends)
    setattr(operator.attrgetter(holder)(torch.backends), name, flipped)
    key, lines = settings.key(), settings.changed(False)
    setattr(operator.attrgetter(holder)(torch.backends), name, not flipped)
    assert key != before and lines == [f"torch.backends.{flag} = {flipped}"]
    assert settings.key() == before


def test_the_choice_of_attention_and_a_librarys_variable_count_and_other_variables_do_not(monkeypatch):
    monkeypatch.setenv("MIOPEN_FIND_MODE", "1")
    settings = Settings()
    before = settings.key()
    monkeypatch.setenv("WANDB_MODE", "off")
    assert settings.key() == before
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert "torch.backends.cuda.enable_flash_sdp(False)" in settings.key()
    monkeypatch.setenv("DISABLE_ADDMM_CUDA_LT", "1")
    del os.environ["MIOPEN_FIND_MODE"]
    assert settings.key() != before
    assert settings.changed(False) == [
        "os.environ['DISABLE_ADDMM_CUDA_LT'] = '1'",
        "os.environ.pop('MIOPEN_FIND_MODE', None)",
    ]
