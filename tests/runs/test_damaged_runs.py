"""A run from a stranger is refused with a reason, or else it can be published, compared and shown."""

import base64
import contextlib
import io
import json
import random
import shutil
import struct
import zipfile
import zlib

import pytest
from PIL import Image

from casebook import CasebookError
from casebook.cases import find_case
from casebook.cli.run_table import print_run
from casebook.gate.changes import compare_runs
from casebook.project import ROOT
from casebook.runs.outputs import read_cells
from casebook.runs.publication import check_run, opened_run, publish
from casebook.runs.store import load_run
from casebook.runs.table import as_csv
from casebook.site import lookup
from casebook.site.renderer import Renderer
from casebook.site.tables import Tables

FORMAT_1 = ROOT / "tests/data/format-1-run"
ODD = [
    None,
    True,
    -1,
    0,
    2**70,
    10**400,
    1e308,
    "",
    "x" * 5000,
    "\x00",
    "7.",
    "9" * 50,
    "amd",
    "emulated",
    [],
    [[]],
    {},
]
ODD += [["image/png"], {"kind": "table"}, {"image/png": 3}, "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"]


def png(*chunks, size=(4, 4)):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 0, 0, 0, 0)), *chunks, (b"IEND", b"")]
    packed = (
        struct.pack(">I", len(data)) + tag + data + struct.pack(">I", zlib.crc32(tag + data)) for tag, data in chunks
    )
    return {"image/png": base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(packed)).decode()}


def zipped(run, path, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(run.rglob("*.*")):
            archive.writestr(file.relative_to(run).as_posix(), file.read_bytes())
    return path


def add(path, results):
    with opened_run(path) as run:
        check_run(run)
        return publish(run, results)


@pytest.mark.parametrize(
    "data",
    [png(), png((b"IDAT", b"junk")), png((b"IDAT", zlib.compress(bytes(6001 * 6000))), size=(6000, 6000)), ["a"], []],
)
def test_an_output_that_cannot_be_shown_is_refused(make_run, tmp_path, data):
    run = make_run(tmp_path, {"one": "clean"}, outputs=[{"output_type": "stream", "text": "a", "data": data}])
    with pytest.raises(CasebookError, match="damaged"):
        add(run, tmp_path / "results")


def test_a_sound_picture_is_taken(make_run, tmp_path):
    output = {"output_type": "display_data", "data": png((b"IDAT", zlib.compress(bytes(20))))}
    published = load_run(add(make_run(tmp_path, {"one": "clean"}, outputs=[output]), tmp_path / "results"))
    [picture] = read_cells(published.notebook_path("one"))[0].outputs
    assert Image.open(io.BytesIO(picture.png)).size == (4, 4)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_that_could_inflate_without_limit_is_not_unpacked(tmp_path, method):
    with pytest.raises(CasebookError, match="Deflate"):
        add(zipped(FORMAT_1, tmp_path / "run.zip", method), tmp_path / "results")


@pytest.mark.parametrize("number", ["1e999", "-Infinity", "NaN"])
def test_a_number_that_is_not_finite_is_refused(make_run, tmp_path, number):
    record = (run := make_run(tmp_path, {"one": "clean"})) / "cases/one.json"
    record.write_text(record.read_text().replace('"measurements": {}', f'"measurements": {{"a": {number}}}'))
    with pytest.raises(CasebookError, match="not finite"):
        add(run, tmp_path / "results")


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    for key in keys:
        yield value, key
        if key not in ("source", "text"):
            yield from places(value[key])


def use(published, folder):
    run, case = load_run(published), find_case("mlp-large-batch")
    evidence, render = Tables([case], [load_run(FORMAT_1), run]), Renderer(folder)
    print_run(run)
    compare_runs(load_run(FORMAT_1), run)
    as_csv(evidence.findings)
    lookup.picker_script(evidence)
    for macro in ("measured", "emulated", "controls", "stacks"):
        render.html(f"tables.{macro}", evidence)
    for stack in evidence.stacks:
        render.html("stack.page", stack, evidence.cases, [])
        for name, result in stack.results.items():
            render.html("stack.outputs_page", stack, result, read_cells(result.run.notebook_path(name)))


def test_a_run_with_any_value_changed_is_refused_or_usable(tmp_path, seeds=range(150)):
    taken = 0
    for seed in seeds:
        dice = random.Random(seed)
        shutil.copytree(FORMAT_1, run := tmp_path / "run", dirs_exist_ok=True)
        file = dice.choice(sorted(run.rglob("*.*")))
        document = json.loads(file.read_text())
        holder, key = dice.choice(list(places(document)))
        if dice.random() < 0.15:
            del holder[key]
        else:
            holder[key] = dice.choice(ODD)
        file.write_text(json.dumps(document))
        try:
            published = add(run, tmp_path / f"results-{seed}")
        except CasebookError:
            continue
        use(published, tmp_path)
        taken += 1
    assert 0.1 < taken / len(seeds) < 0.9


def test_a_zip_with_any_byte_changed_is_refused_or_whole(tmp_path, seeds=range(400)):
    sound = zipped(FORMAT_1, tmp_path / "sound.zip").read_bytes()
    for seed in seeds:
        dice, damaged = random.Random(seed), bytearray(sound)
        damaged[dice.choice([dice.randrange(60), -dice.randrange(1, 250), dice.randrange(len(sound))])] = (
            dice.randrange(256)
        )
        (tmp_path / "run.zip").write_bytes(damaged)
        with contextlib.suppress(CasebookError), opened_run(tmp_path / "run.zip") as run:
            check_run(run)
            assert run.cases == load_run(FORMAT_1).cases
