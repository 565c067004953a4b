"""Measures `casebook hunt`, and prints each table as Markdown.

python benchmarks/hunt/run.py planted healthy compiled real overhead finetune [--device cuda] [--jobs 8] [--full]

The models come from `transformers`, with random weights: ResNet-18 on 64x64 images, and GPT-2 and ViT with two blocks
of width 128.

- planted: faults of 10 kinds, such as a 32-bit overflow, a launch grid's limit, a tail tile, a narrow accumulator and a
  race. The baselines are `torch.autograd.detect_anomaly`, and comparing the final output with a healthy run's, which
  notices every fault but names no operator, line or edge.
- healthy: those models, an LSTM and a GRU, training and inferring in fp32, fp16 and bf16, and the first three under
  autocast. ViT meets one real fault: in bf16, the CPU's kernel sums a layer norm's bias gradient in bf16. It shows only
  in repeats of a call, so a hunt finds it only in the runs that sample one.
- compiled: 8 forms under Inductor, with dropout, autocast, dynamic shapes, checkpointing and an optimiser's step.
- finetune: six AdamW steps of DistilBERT on 8 texts of 64 tokens; then with fused AdamW; then with a new length at each
  step, so that no call repeats. The times cover the whole command.
- overhead: 200 steps of a model. With --full, ResNet-18 takes 32 images of 224x224.
- real: the scripts in real/, which meet these faults of torch's own. None is a ROCm result.

    on the CPU, with torch 2.13.0
      norm.py               linalg_vector_norm loses precision in fp32, near 22 million values
      embedding.py          embedding_dense_backward loses precision in bf16, near 220 repeats of an index
      attention_nan.py      fused attention loses a NaN
      masked_rows.py        its backward pass is wrong in rows that are masked throughout
      group_norm.py         native_group_norm is wrong in channels-last
      segment_loss.py       nll_loss2d_forward gives an infinite loss in fp16
      tag_bags.py           _embedding_bag_backward is wrong, in float64 too
      fused_sgd.py          _fused_sgd_ does not update bf16 weights
      antialias.py          _upsample_bilinear2d_aa resizes to one column wrongly, in float64 too
      compiled_pooling.py   avg_pool2d has a wrong gradient when Inductor compiles it
    on an NVIDIA H100, with torch 2.11.0
      pooling.py            avg_pool2d_backward is wrong in channels-last
      layer_norm.py         native_layer_norm is wrong in fp16, past 4,194,304 rows of 1,024 features
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from planted import FAULTS

HERE = Path(__file__).resolve().parent
MODELS = {"resnet": "ResNet-18", "gpt2": "GPT-2", "vit": "ViT"}
PRECISIONS = ["float32", "float16", "bfloat16", "autocast-float16", "autocast-bfloat16"]
REAL = {"cpu": ["norm", "embedding", "compiled_pooling"], "cuda": ["pooling", "layer_norm", "full_hd"]}
REAL["cpu"] += ["attention_nan", "group_norm", "segment_loss", "tag_bags", "fused_sgd", "antialias", "masked_rows"]
FINETUNINGS = ["--steps 6", "--steps 6 --adam fused", "--steps 6 --ragged"]


def timed(command):
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return done, time.perf_counter() - started


def hunt(options, script, *arguments, planting=None):
    """`planting` is a line of Python for the stack to run as it starts."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(planting or "")
        path = os.pathsep.join(filter(None, [folder, str(HERE), os.environ.get("PYTHONPATH")]))
        stack = ["--python", shlex.join(["env", f"PYTHONPATH={path}", sys.executable])] if planting else []
        flags = ["--json", "--device", options.device, "--out", options.out or Path(folder, "out"), *stack]
        done, seconds = timed([sys.executable, "-m", "casebook", "hunt", HERE / script, *flags, "--", *arguments])
    if done.returncode not in (0, 1) or not done.stdout:
        print(f"{script} {arguments} {planting}: {done.stderr[-1500:]}", file=sys.stderr)
    found = json.loads(done.stdout or '{"faults": []}') | {"seconds": seconds, "printed": done.stderr}
    if options.log:
        with options.log.open("a") as log:
            print(json.dumps({"hunt": [script, *arguments, planting], **found}), file=log)
    return found


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n", flush=True)


def short(operator):
    return operator.split(".")[1 if operator.startswith("aten.") else -1]


def spell_edge(edge):
    return f"{edge['axis']} {edge['last_good']:,} / {edge['first_bad']:,}"


def planted(options, pool):
    def one(number):
        fault = FAULTS[number]
        planting = f"import planted; planted.plant({number})"
        faults = hunt(options, "train.py", fault.model, "--mode", fault.mode, planting=planting)["faults"]
        found = faults[0] if faults else {"op": "aten.nothing", "boundaries": [], "kind": "", "proven": False}
        edges = [edge for edge in found["boundaries"] if edge["exact"] and edge["last_good"] == fault.edge]
        edge = "has none" if fault.edge is None else f"✓ {spell_edge(edges[0])}" if edges else "✗"
        right = len(faults) == 1 and re.fullmatch(fault.operator, short(found["op"]))
        named = f"{'✓' if right else '✗'} `{short(found['op'])}`"
        return [fault.kind, MODELS[fault.model], fault.how, named, edge, found["kind"], "✓" if found["proven"] else "✗"]

    chosen = options.only or range(len(FAULTS))
    command = [sys.executable, HERE / "baselines.py", options.device]
    baselines = None if options.only else pool.submit(timed, command)
    rows = list(pool.map(one, chosen))
    columns = ["fault", "model", "planted as", "operator", "edge", "called", "reproducer"]
    if baselines:
        done = baselines.result()[0]
        others = json.loads(done.stdout or sys.exit(done.stderr))
        rows = [row + other for row, other in zip(rows, others, strict=True)]
        columns += ["`detect_anomaly`", "final output"]
    table(columns, rows)


def healthy(options, pool):
    def one(setup):
        model, precision = setup
        flags = ["--precision", *precision, "--mode", "training", "inference", *["--full"] * options.full]
        return hunt(options, "train.py", model, *flags)

    groups = [PRECISIONS[:3], PRECISIONS[3:]]
    hunts = {name: [pool.submit(one, (model, group)) for group in groups] for model, name in MODELS.items()}
    hunts["LSTM and GRU"] = [pool.submit(hunt, options, "recurrent.py")]
    rows = []
    for name, futures in hunts.items():
        own = [future.result() for future in futures]
        alarms = [fault["op"] for found in own for fault in found["faults"]] + [
            f["problem"] for f in own if f["problem"]
        ]
        unchecked = sorted({f"`{short(row['op'])}`" for found in own for row in found["unchecked"]})
        counts = [f"{sum(found[key] for found in own):,}" for key in ("checked", "distinct_checked", "distinct")]
        rows.append([name, counts[0], f"{counts[1]} of {counts[2]}", ", ".join(alarms) or 0, ", ".join(unchecked)])
    table(["model", "calls checked", "distinct calls checked", "alarms", "not checked"], rows)


def compiled(options, pool):
    def one(form):
        found = hunt(options, "compiled.py", form)
        alarms = [fault["op"] for fault in found["faults"]] + [found["problem"]] * bool(found["problem"])
        caveats = {row["reason"].partition(",")[0] for row in found["unchecked"] if "torch.compile" in row["op"]}
        covered = f"{found['distinct_checked']} of {found['distinct']}"
        return [form, covered, ", ".join(alarms) or 0, "; ".join(sorted(caveats)), f"{found['seconds']:.0f} s"]

    forms = timed([sys.executable, HERE / "compiled.py"])[0].stdout.split()
    table(["form", "distinct calls checked", "alarms", "caveats on graphs", "time"], list(pool.map(one, forms)))


def real(options, pool):
    def one(name):
        found = hunt(options, f"real/{name}.py")
        return [
            [f"`{name}.py`", f"`{short(fault['op'])}`", fault["kind"], "; ".join(map(spell_edge, fault["boundaries"]))]
            + ["✓" if fault["proven"] else "✗", f"{found['seconds']:.0f} s"]
            for fault in found["faults"]
        ] or [[f"`{name}.py`", "none", f"{found.get('checked')} calls are right", "", "", f"{found['seconds']:.0f} s"]]

    rows = [row for rows in pool.map(one, REAL[options.device]) for row in rows]
    table(["script", "operator", "called", "edges", "reproducer", "time"], rows)


def first_case(options, _):
    """The first case's script, with its mechanism planted."""
    planting = "import planted; planted.drop_rows()"
    found = hunt(options, "real/full_hd.py", planting=planting)
    rows = [
        [
            f"`{short(f['op'])}`",
            spell_edge(f["boundaries"][0]),
            f["known_case"],
            f["proven"],
            f"{found['seconds']:.0f} s",
        ]
        for f in found["faults"]
    ]
    table(["operator", "edge", "known case", "proven", "start to reproducer"], rows)


def overhead(options, _):
    rows = []
    for model in options.models:
        arguments = [model, "--steps", "200", *["--full"] * options.full]
        plain, plain_seconds = timed([sys.executable, HERE / "train.py", *arguments])
        found = hunt(options, "train.py", *arguments)
        loops = [float(re.search(r"loop ([\d.]+) s", text)[1]) for text in (plain.stdout, found["printed"])]
        pairs = (plain_seconds, found["seconds"]), loops
        times = [f"{alone:.1f} s, {watched:.1f} s: {watched / alone:.2f}x" for alone, watched in pairs]
        rows.append([MODELS[model], *times, f"{found['checked']:,} of {found['calls']:,}", len(found["faults"])])
    table(["model", "whole command: plain, hunted", "the 200 steps alone", "calls checked", "alarms"], rows)


def measured(command):
    """Of all its processes. A page that several of them share counts in each."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak, busy = time.perf_counter(), 0, {}
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(it.memory_info().rss for it in family))
                busy |= {it.pid: sum(it.cpu_times()[:2]) for it in family}
            time.sleep(0.03)
        output.seek(0)
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "busy": sum(busy.values()), "peak": peak / 1e9, "printed": output.read()}


def finetune(options, _):
    """Each figure is the median of runs that take turns."""
    rows, script = [], HERE / "finetune.py"
    command = [sys.executable, "-m", "casebook", "hunt", script, "--json", "--device", options.device, "--"]
    for flags in options.finetune:
        commands = [[*start, *flags.split()] for start in ([sys.executable, script], command)]
        plain, hunted = zip(*(map(measured, commands) for _ in range(options.repeats)), strict=True)
        cells = []
        for key, unit in (("seconds", "s"), ("busy", "s"), ("peak", "GB")):
            alone, watched = (statistics.median(run[key] for run in runs) for runs in (plain, hunted))
            cells.append(f"{alone:.3g} {unit}, {watched:.3g} {unit}: {watched / alone:.2f}x")
        found = json.loads(hunted[-1]["printed"])
        rows.append([f"`{flags}`", *cells, f"{found['distinct_checked']} of {found['distinct']}", len(found["faults"])])
    table(["flags", "time: plain, hunted", "CPU time", "peak memory", "distinct calls checked", "alarms"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (planted, healthy, compiled, real, first_case, overhead, finetune)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--full", action="store_true", help="the models' published sizes")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS, help="for the overhead")
    parser.add_argument("--finetune", nargs="+", default=FINETUNINGS, help="the flags of finetune.py for each row")
    parser.add_argument("--repeats", type=int, default=3, help="of each fine-tuning")
    parser.add_argument("--only", type=int, nargs="+", help="just these planted faults, without the baselines")
    parser.add_argument("--out", type=Path, help="keep the hunts' files here")
    parser.add_argument("--log", type=Path, help="add each hunt's JSON to this file")
    given = parser.parse_args()
    if given.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // given.jobs))
    with ThreadPoolExecutor(given.jobs) as threads:
        for name in given.parts:
            parts[name](given, threads)
