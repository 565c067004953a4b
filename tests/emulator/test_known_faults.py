"""AMD's own kernels on each side of the known edges, and the chapters that are told from them."""

import json

import pytest

from casebook.emulator.builds import find_build
from casebook.emulator.cards import CARDS
from casebook.emulator.launcher import python_command, with_target
from casebook.stack import Stack
from casebook.worker.oracle import judge_product


def tall_product(rows, device):
    import torch

    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 3).requires_grad_(False).to(device)
    table = torch.randn(rows, 8).to(layer.weight)
    return judge_product(layer(table), table, layer.weight.T, layer.bias)


@pytest.fixture
def stack_of(need_rocm):
    def start(target, rocm=None):
        need_rocm("hipblaslt", target=target, rocm=rocm)
        return Stack(python_command(target, rocm), "cuda", evidence="emulated")

    return start


def test_gfx1201_leaves_the_row_past_the_edge_unwritten(stack_of):
    with stack_of("gfx1201") as stack:
        under, over = (stack.probe(tall_product, rows=rows) for rows in (524_288, 524_289))
    assert under.ok and under.activity.tallest.grid == (1, 65_536, 1)
    assert (over.status, over.get("first_wrong_row"), over.get("wrong"), over.get("unwritten")) == (
        "wrong",
        524_288,
        3,
        3,
    )
    assert over.activity.on_amd == {"addmm": {"hipBLASLt": 1}}
    assert "s_and_b32 s3, 0xffff, ttmp7" in over.activity.tallest.id_reads


def test_gfx1100_lays_the_same_tiles_along_x(stack_of, monkeypatch):
    monkeypatch.setenv("TORCH_BLAS_PREFER_HIPBLASLT", "1")  # as AMD's fork of torch does
    with stack_of("gfx1100") as stack:
        over = stack.probe(tall_product, rows=524_289)
    assert over.ok and over.activity.tallest.grid == (65_537, 1, 1)
    assert not over.activity.tallest.id_reads


def test_a_library_with_no_kernels_for_the_card_is_a_gap_and_no_crash(emulated, need_rocm, tmp_path):
    need_rocm("rocblas")
    build = find_build(None, CARDS["gfx1201"])
    (tmp_path / "lib/rocblas/library").mkdir(parents=True)
    (tmp_path / "lib/rocblas/library/TensileLibrary_lazy_gfx1100.dat").touch()
    for library in ("hip", "rocblas"):
        (tmp_path / "lib" / build.file(library).name).symlink_to(build.file(library))
    code = "import casebook_emulator; casebook_emulator.library('rocblas')"
    assert "Unsupported: the emulator lacks kernels for gfx1201" in emulated(code, rocm=str(tmp_path)).stderr


def die(after_a_lack):
    import os

    import casebook_emulator

    if after_a_lack:
        casebook_emulator.activity.lacks("a library's kernels")
    os.abort()


def test_a_worker_that_dies_of_what_the_emulator_lacks_has_not_crashed(stack_of):
    with stack_of("gfx1201") as stack:
        lacking, crashed = (stack.probe(die, after_a_lack=it) for it in (True, False))
    assert (lacking.status, lacking.activity.lacks) == ("unsupported", ["a library's kernels"])
    assert (crashed.status, crashed.activity.lacks) == ("crashed", [])


def test_only_an_emulated_stack_has_a_twin():
    assert with_target(python_command("gfx1201", "7.1.1"), "gfx1100") == python_command("gfx1100", "7.1.1")
    assert with_target(python_command("gfx1100", "5.5.1"), "gfx1201") is None
    assert with_target("docker run -i image python3", "gfx1100") is None


@pytest.mark.slow
def test_the_lstm_chapter_finds_the_edge_in_miopen(casebook, need_rocm, tmp_path):
    need_rocm("hipblaslt", "miopen")
    sizes = ["-p", "batch=32769", "-p", "steps=2", "-p", "hidden=4"]
    done = casebook("run", "lstm-large-batch", "--emulate", "gfx1201", *sizes, "--results", tmp_path, "--json")
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["evidence"], finding["verdict"]) == (1, "emulated", "reproduced")
    assert finding["boundary"]["last_good"] == 32_768
    shown = next(tmp_path.glob("*/cases/*.ipynb")).read_text()
    assert "gfx1100, batch 32,769" in shown and "ttmp7" in shown.split("every instruction that read")[1]


@pytest.mark.slow
def test_the_bmm_chapter_finds_the_edge_along_z(casebook, need_rocm, tmp_path):
    need_rocm("hipblaslt", "rocblas")
    sizes = ["-p", "width=257", "-p", "height=256"]
    done = casebook("run", "bmm-large-batch", "--emulate", "gfx1201", *sizes, "--results", tmp_path, "--json")
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["evidence"], finding["boundary"]["last_good"]) == (1, "emulated", 65_536)
    shown = next(tmp_path.glob("*/cases/*.ipynb")).read_text()
    assert "gfx1100, batch 65,537" in shown and "z, the high 16 bits of ttmp7" in shown


@pytest.mark.parametrize("renamed", [False, True])
def test_gfx803s_product_is_right_once_its_division_leaves_two_registers_alone(on_bench, renamed):
    code = f"""
        import re
        from casebook.emulator import program
        from casebook.project import ROOT
        __import__("sys").path.append(str(ROOT / "notebooks"))
        from blas_calls import call_blas, open_blas

        bench.step_by_step()
        read, dividing = program.instruction_at, []

        def altered(*arguments, **options):
            instruction = read(*arguments, **options)
            if instruction.text.endswith("0x10000001"):  # it divides by 8 through this factor
                dividing[:] = [instruction.offset]
            if {renamed} and dividing and 0 < instruction.offset - dividing[0] < 100:
                return instruction._replace(text=re.sub(r"\\bv([01])\\b", r"v10\\1", instruction.text))
            return instruction

        program.instruction_at = altered
        a, b, c = np.random.default_rng(0).normal(size=(3, 40, 40)).astype("f4")
        call_blas(open_blas("cuda:0"), "sgemm", "N", "N", 40, 40, 40, 1.0, b, 40, a, 40, 0.0, c, 40)
        say([bool(dividing), bool(np.allclose(c, a @ b, atol=1e-4))])
    """
    assert on_bench(code, "gfx803", libraries=["rocblas"]).said == [[True, renamed]]
