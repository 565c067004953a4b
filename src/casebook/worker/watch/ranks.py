"""Runs a script under the stack's own torchrun, with a watch in each rank.

A rank has no link to the book. It writes its notes in a folder of its own, and the worker passes them on.
"""

from __future__ import annotations

import faulthandler
import glob
import os
import sys
import time
import traceback
from typing import IO

from casebook.worker.link import wire
from casebook.worker.link.bootstrap import line_running
from casebook.worker.link.supervisor import die_with_parent
from casebook.worker.probe import report
from casebook.worker.watch.messages import Invocation, Note, ScriptEnd, TimeLimits
from casebook.worker.watch.scratch import capture_output, folder_of_rank, furnish
from casebook.worker.watch.script import Tell, heartbeat, one_at_a_time, watch_here


def launch(folder: str, program: Invocation, limits: TimeLimits) -> ScriptEnd:
    import torch.distributed

    if not torch.distributed.is_available():
        return {"skip": "this build of torch has no torchrun"}
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    starter = os.path.join(folder, "rank.py")
    with open(starter, "wb") as file:
        statements = (
            f"from casebook.worker.watch import ranks; ranks.watch_rank({folder!a}, {program!a}, {os.getpid()})"
        )
        file.write(line_running(__spec__.loader.sources, statements))  # type: ignore[union-attr]
    tell = one_at_a_time(report)
    relay, ending = _Relay(folder, tell), ScriptEnd(exit_status=0)
    sys.argv = ["torchrun", *(program["launcher"] or []), starter]
    with heartbeat(folder, tell, relay.pulse, limits):
        try:
            run.run(run.parse_args(sys.argv[1:]))
        except ChildFailedError as error:
            for rank, failure in error.failures.items():
                tell({"rank": rank, "death": failure.exitcode})
            ending = {"exit_status": 1}
        except SystemExit:
            ending = {"exit_status": 2, "error": "torchrun does not take these options"}
        except Exception as error:
            traceback.print_exc(limit=0)
            ending = {"exit_status": 1, "error": f"torchrun raised {type(error).__name__}: {error}"[:2000]}
    relay.pulse()
    return ending


class _Relay:
    def __init__(self, folder: str, tell: Tell) -> None:
        self._folder, self._tell = folder, tell
        self._read: dict[str, int] = {}
        self._first_fault_at: float | None = None

    def pulse(self) -> tuple[Note, float | None]:
        for path in glob.glob(os.path.join(glob.escape(self._folder), "rank*", "notes")):
            with open(path, "rb") as notes:
                notes.seek(self._read.get(path, 0))
                for line in notes:
                    if line.endswith(b"\n"):  # or the rank is still writing it
                        self._read[path] = self._read.get(path, 0) + len(line)
                        self._pass_on(wire.loads(line))
        return {}, self._first_fault_at

    def _pass_on(self, note: Note) -> None:
        if "fault" in note or "raised" in note:
            self._first_fault_at = self._first_fault_at or time.monotonic()
        self._tell(note)


def watch_rank(folder: str, program: Invocation, launcher: int) -> None:
    """Run one rank's script under the watch, write its notes to a file, and end the process."""
    die_with_parent()  # torchrun gives each rank a session of its own, which the end of the worker would not reach
    if os.name == "posix":
        os.kill(launcher, 0)  # raises if it has gone already
    rank = int(os.environ["RANK"])
    del sys.path[0]  # the scratch folder
    folder = furnish(folder_of_rank(folder, rank))
    capture_output(folder)
    faulthandler.enable()
    with open(os.path.join(folder, "notes"), "ab", buffering=0) as notes:
        _write(notes, {"rank": rank, "read": 0})  # torchrun may have started this rank before
        ending = watch_here(folder, program, None, lambda note: _write(notes, {**note, "rank": rank}))
        _write(notes, {"rank": rank, "end": ending})
    os._exit(ending["exit_status"])


def _write(notes: IO[bytes], note: Note) -> None:
    notes.write(wire.dumps(note) + b"\n")
