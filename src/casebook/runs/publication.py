"""Checks a run, which may be a stranger's, and copies it among the published ones."""

import hashlib
import json
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from casebook.cases import NAME_PATTERN, first_complaint
from casebook.cases.text_files import decode
from casebook.privacy import scrub_strings, without_secrets
from casebook.problems import CasebookError
from casebook.runs.displacement import left_standing, says_more
from casebook.runs.outputs import read_cells
from casebook.runs.pasted import RESULT_END, RESULT_START, write_pasted_run
from casebook.runs.records import CaseRecord, Header, NotebookJson
from casebook.runs.store import (
    MAX_RUN_BYTES,
    Run,
    load_run,
    load_runs,
    read_json,
    save_case,
    stack_slug,
    whole_folder,
    write_whole,
)

_RUN_FILE = re.compile(rf"run\.json|cases/{NAME_PATTERN.strip('^$')}\.(json|ipynb)")
_PRIVATE = re.compile(r"(?<![\w.])(?:/home|/Users|[A-Za-z]:\\+Users)[\\/]+\w[\w.-]*|\bGPU-[0-9a-fA-F][0-9a-fA-F-]{15,}")


@contextmanager
def opened_run(path: Path) -> Iterator[Run]:
    """The run in a folder, a zip or a pasted result, where - is stdin. A folder that holds just one run will do."""
    if path.name == "run.json" and path.is_file():
        path = path.parent
    if path.is_dir():
        inside = [] if (path / "run.json").exists() else list(path.glob("[!.]*/run.json"))
        if len(inside) > 1:
            raise CasebookError(f"{path} holds {len(inside)} runs. Name one, such as {max(inside).parent}.")
        yield load_run(inside[0].parent if inside else path)
        return
    if not path.is_file() and str(path) != "-":
        raise CasebookError(f'There is no run "{path}".')
    with tempfile.TemporaryDirectory() as scratch:
        if (text := _pasted_text(path)) is None:
            _unzip(path, Path(scratch))
        else:
            write_pasted_run(text, Path(scratch))
        try:
            yield load_run(Path(scratch))
        except CasebookError as error:
            raise CasebookError(str(error).replace(scratch, str(path))) from None


def _pasted_text(path: Path) -> str | None:
    """The text of a file or of stdin, or None for a file that holds no reproducer's result."""
    if str(path) == "-":
        if sys.stdin.isatty():
            print("Paste the result, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
        return decode(sys.stdin.buffer.read(MAX_RUN_BYTES))
    with path.open("rb") as file:
        text = "" if zipfile.is_zipfile(path) else decode(file.read(MAX_RUN_BYTES))
    return text if RESULT_START in text or RESULT_END in text else None


def _unzip(path: Path, folder: Path) -> None:
    """Takes only the files that a run has, under names of our own making, so none can land elsewhere."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
            if unsafe := [name for name in members if name.startswith("/") or ".." in name.split("/")]:
                raise CasebookError(f"{path} has a file that points outside it: {unsafe[0]!r}.")
            tops = [name.removesuffix("run.json") for name in members if name.split("/")[-1] == "run.json"]
            if len(tops) != 1:
                raise CasebookError(f"{path} must hold one run, but it has {len(tops)} files named run.json.")
            room = MAX_RUN_BYTES
            for name, member in members.items():
                if name.startswith(tops[0]) and _RUN_FILE.fullmatch(inner := name.removeprefix(tops[0])):
                    # zipfile inflates the other kinds without a limit, whatever size is asked for.
                    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                        raise CasebookError(f"{path} is compressed in an unusual way. Zip it again with Deflate.")
                    with archive.open(member) as stream:
                        data = stream.read(room + 1)
                    if (room := room - len(data)) < 0:
                        raise CasebookError(f"{path} unpacks to more than a run may be ({MAX_RUN_BYTES // 10**6} MB).")
                    (folder / inner).parent.mkdir(exist_ok=True)
                    (folder / inner).write_bytes(data)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError) as error:
        raise CasebookError(
            f"{path} is neither a run's folder, a reproducer's result nor a readable zip: {error}."
        ) from None


def check_run(run: Run) -> int:
    """The run's size in bytes. Raises CasebookError if it is not fit to publish."""
    if not run.cases:
        raise CasebookError(f"{run.folder} has no finished case.")
    files = _files_of(run)
    for case in run.cases:
        read_cells(run.notebook_path(case))
    if (size := sum(path.stat().st_size for path in files)) > MAX_RUN_BYTES:
        raise CasebookError(f"{run.folder} takes {size / 10**6:.1f} MB, over the limit of {MAX_RUN_BYTES // 10**6} MB.")
    for path in files:
        if private := _PRIVATE.search(json.dumps(read_json(path))):
            raise CasebookError(f'{path} names a home folder or a GPU serial ("{private[0]}"). Take it out first.')
    return size


def destination(run: Run, results: Path) -> Path:
    """The published folder, named for the run's contents so that adding it twice changes nothing."""
    contents = run.header.model_dump_json() + "".join(record.model_dump_json() for record in run.cases.values())
    digest = hashlib.sha256(contents.encode()).hexdigest()[:8]
    return results / f"{run.header.started:%Y%m%d}-{stack_slug(run.stack)}-{digest}"


def outdated_by(run: Run, results: Path) -> list[Run]:
    """The published runs that this one makes needless: earlier copies of it, and older runs that anyone can repeat."""
    published = destination(run, results)
    return [
        old
        for old in load_runs([results])[0]
        if old.cases.keys() <= run.cases.keys()
        and old.folder != published
        and old.folder.resolve() != run.folder.resolve()
        and (old.header == run.header or (old.header.started < run.header.started and _repeats(old, run)))
        and not any(_loses(record, run.cases[case], old.stack.is_amd_hardware) for case, record in old.cases.items())
    ]


def _loses(old: CaseRecord, new: CaseRecord, on_card: bool) -> bool:
    return bool(left_standing(old, new, on_card)) or says_more(old, new, on_card)


def _repeats(old: Run, new: Run) -> bool:
    """Whether both are controls on one device, or the same emulated stack with the same verdicts."""
    if new.stack.emulator:
        kept = all(record.verdict == new.cases[case].verdict for case, record in old.cases.items())
        return kept and (old.stack.emulator, old.stack.rocm) == (new.stack.emulator, new.stack.rocm)
    return new.stack.is_control and (old.stack.vendor, old.stack.device) == (new.stack.vendor, new.stack.device)


def without_its_secrets(run: Run) -> Run:
    """The run with its header and records scrubbed. `publish` scrubs its notebooks."""
    try:
        cases = {case: CaseRecord(**_scrubbed(record.model_dump(mode="json"))) for case, record in run.cases.items()}
        return Run(run.folder, Header(**_scrubbed(run.header.model_dump(mode="json"))), cases)
    except ValidationError as error:
        raise CasebookError(
            f"{run.folder} has a secret that must be taken out by hand: {first_complaint(error)}"
        ) from None


def holds_secrets(run: Run) -> bool:
    return any(_scrubbed(stored := read_json(path)) != stored for path in _files_of(run))


def _scrubbed(stored: Any) -> Any:
    return scrub_strings(stored, without_secrets, skip={"image/png"})


def _files_of(run: Run) -> list[Path]:
    notebooks = list(map(run.notebook_path, run.cases))
    return [run.folder / "run.json", *notebooks, *(path.with_suffix(".json") for path in notebooks)]


def publish(run: Run, results: Path) -> Path:
    outdated = outdated_by(run, results)
    with whole_folder(folder := destination(run, results)) as draft:
        write_whole(draft / "run.json", run.header.model_dump_json(indent=1))
        for case, record in run.cases.items():
            save_case(draft, record, _scrubbed(_inert(read_json(run.notebook_path(case)))))
    for old in outdated:
        shutil.rmtree(old.folder, ignore_errors=True)
    return folder


def _inert(notebook: NotebookJson) -> NotebookJson:
    """Strip a notebook of HTML and scripts, for whoever opens it in Jupyter."""
    for cell in notebook["cells"]:
        for output in cell.get("outputs", []):
            for kind in set(output.get("data", {})) - {"text/plain", "image/png"}:
                del output["data"][kind]
    return notebook
