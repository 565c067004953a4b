"""Files as editors and shells save them."""

import pytest

from casebook.cases import load_case
from casebook.site.outline import read_outline

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("title", ["é", "José’s café – £5 ± 2 °C", "Größe"])
def test_facts_and_settings_read_the_same_however_they_were_saved(tmp_path, monkeypatch, encoding, title):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.toml").write_bytes(f'title = "{title}"\r\n'.encode(encoding))
    (tmp_path / "_config.yml").write_bytes(f"title: {title}\r\n".encode(encoding))
    assert load_case(tmp_path / "one.py").title == read_outline().settings["title"] == title
