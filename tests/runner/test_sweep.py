import json

import pytest

from casebook import find_map
from casebook.cases import all_cases
from casebook.cases.parameters import sweep_points
from casebook.figures.maps import draw_map
from casebook.problems import CasebookError
from casebook.runs.known_stacks import gather
from casebook.runs.store import load_runs
from casebook.stack import Stack


def test_each_point_is_a_run_and_they_share_the_gpus(casebook, project, quick_python):
    stack = ["--python", quick_python(GPUS="gfx1201 gfx1201", ROCM="7.2.1", EDGE=40)]
    done = casebook("run", "one", "--sweep", "size=50,30", *stack, "--json", cwd=project)
    rows = json.loads(done.stdout)["sweep"]
    assert done.returncode == 1
    assert [(row["parameters"], row["verdict"]) for row in rows] == [
        ({"size": 50}, "reproduced"),
        ({"size": 30}, "clean"),
    ]
    assert "on cuda:0" in done.stderr and "on cuda:1" in done.stderr
    # The later, smaller point does not take the fault back.
    assert gather(all_cases(), load_runs([project / "runs"])[0])[0].results["one"].record.verdict == "reproduced"

    again = casebook("run", "one", "--sweep", "size=50,30,20", *stack, "--resume", cwd=project)
    assert [line.split(":")[0].strip() for line in again.stderr.splitlines() if "done in" in line] == ["one size=20"]
    assert (len(list(project.glob("runs/*"))), again.stdout.count("clean")) == (3, 2)


def test_points_are_every_combination():
    assert sweep_points(["a=1,2", 'b=x, "y,z"'], []) == [(a, b) for a in ("a=1", "a=2") for b in ("b=x", "b=y,z")]


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["size"], "lacks a value"),
        (["size=1,,2"], "lacks a value"),
        (["note=a,b"], "given twice"),
        (["device=cpu,cuda"], "--stacks"),
        ([f"{name}={','.join(map(str, range(40)))}" for name in "ab"], "1,600 points"),
    ],
)
def test_a_bad_sweep_is_refused(sweeps, message):
    with pytest.raises(CasebookError, match=message):
        sweep_points(sweeps, ["note=c"])


def test_a_bad_value_stops_the_sweep_before_any_run(casebook, project):
    done = casebook("run", "one", "--sweep", "size=5,wide", cwd=project)
    assert (done.returncode, "whole number" in done.stderr, list(project.glob("runs/*"))) == (2, True, [])


def area(rows, width):
    return {"skip": "too wide"} if width > 8 else {"ok": rows * width <= 16}


def test_a_map_has_an_answer_or_none_for_each_pair():
    with Stack(preload=()) as stack:
        found = find_map(area, {"rows": [2, 4], "width": [4, 8, 16]}, on=stack)
    assert list(found.failed.values()) == [False, False, None, False, True, None]
    assert [len(it.get_offsets()) for it in draw_map(found).axes[0].collections] == [3, 1, 2]
