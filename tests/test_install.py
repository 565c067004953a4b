import os
import re
import subprocess
import sys
import zipfile

import pytest
import typer.main

from casebook.cli import app
from casebook.project import ROOT


def test_the_wheel_runs_and_builds_in_an_empty_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
        assert sum(member.file_size for member in wheel.infolist() if "results" not in member.filename) < 3_000_000
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))).decode()
    needed = [line for line in metadata.splitlines() if line.startswith("Requires-Dist") and "extra" not in line]
    assert not re.search("sphinx|jupyter-book|torch|tensorflow", "".join(needed))

    (empty := tmp_path / "empty").mkdir()

    def casebook(*arguments, status=0):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed"), "CASEBOOK_CACHE": str(tmp_path)}
        command = [sys.executable, "-m", "casebook", *arguments]
        done = subprocess.run(command, cwd=empty, env=environment, stdout=subprocess.PIPE, text=True)
        assert done.returncode == status
        return done.stdout

    assert str(tmp_path / "installed") in casebook("list", "--json")
    casebook("run", "mlp-large-batch", "-p", "width=8", "-p", "height=8", "--device", "cpu", status=2)
    casebook("build")
    assert "at 8x8" not in (empty / "_build/html/notebooks/mlp-large-batch.html").read_text()  # it decided less
    assert next(empty.glob("runs/*")).name in (empty / "_build/html/downloads/findings.csv").read_text()
    assert "figures/" in (empty / "_build/html/notebooks/lstm-large-batch.html").read_text()
    [offered] = empty.glob("_build/html/downloads/*.whl")
    assert f"../../downloads/{offered.name}" in (empty / "_build/html/book/guide/index.html").read_text()
    with zipfile.ZipFile(offered) as again, zipfile.ZipFile(tmp_path / offered.name) as wheel:
        assert sorted(again.namelist()) == sorted(wheel.namelist())


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_the_manual_names_every_flag(name):
    synopsis = (ROOT / "book/manual/running.md").read_text().partition("## Every command")[2]
    [line] = re.findall(rf"^casebook {name}\b.*(?:\n +\[.*)*", synopsis, re.M)[:1]
    flags = {option.opts[0] for option in typer.main.get_command(app).commands[name].params if option.opts[0][0] == "-"}
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", line)) == flags
