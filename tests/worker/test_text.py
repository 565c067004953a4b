"""Files as editors and shells save them."""

import pytest

from casebook import CasebookError
from casebook.cases import read_text
from casebook.watching.script import libraries_for
from casebook.worker.text import decode_python


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_reader_takes_every_unicode_encoding(tmp_path, encoding):
    (script := tmp_path / "a.py").write_bytes("nn.LSTM  # é\r\n".encode(encoding))
    assert read_text(script) == decode_python(script.read_bytes()) == "nn.LSTM  # é\n"
    assert "miopen" in libraries_for(script)


def test_only_a_script_may_name_another_encoding(tmp_path):
    (script := tmp_path / "a.py").write_bytes("# coding: latin-1\n'é'".encode("latin-1"))
    assert decode_python(script.read_bytes()).endswith("'é'")
    with pytest.raises(CasebookError, match="Save it as UTF-8"):
        read_text(script)
