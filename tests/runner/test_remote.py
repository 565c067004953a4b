"""A real sshd and a real one-node Slurm, each started on loopback for its test."""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(ready, what):
    deadline = time.monotonic() + 60
    while not ready():
        assert time.monotonic() < deadline, f"{what} did not come up"
        time.sleep(0.2)


@pytest.fixture
def daemon():
    started = []
    yield lambda *command, **options: started.append(subprocess.Popen(command, **options))
    for process in started[::-1]:
        process.terminate()
        process.wait(30)


@pytest.fixture
def ssh(tmp_path, daemon):
    if not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("needs openssh-server")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    key, port = tmp_path / "key", free_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    settings = [f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PidFile=none"]
    daemon("/usr/sbin/sshd", "-D", "-f", os.devnull, "-h", key, *(f"-o{setting}" for setting in settings))
    options = ["-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={os.devnull}", "-oBatchMode=yes"]
    command = ["ssh", "-F", os.devnull, "-i", str(key), "-p", str(port), *options, "127.0.0.1"]
    wait_until(lambda: subprocess.run([*command, "true"], capture_output=True).returncode == 0, "sshd")
    return shlex.join(command)


def test_a_stack_behind_ssh_with_a_chatty_login(casebook, project, quick_python, ssh):
    done = casebook("run", "one", "--python", f"{ssh} echo Welcome ; {quick_python(EDGE=33)}", "--json", cwd=project)
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["boundary"]["last_good"]) == (1, 33)
    assert "127.0.0.1" not in "".join(path.read_text() for path in project.glob("runs/**/*.*"))


def test_a_hunt_behind_ssh_writes_its_files_here(casebook, tmp_path, ssh):
    (tmp_path / "script.py").write_text(
        "import torch\nsums = torch.zeros(1).bfloat16()\n"
        "sums.index_put_((torch.zeros(4096).long(),), torch.ones(4096).bfloat16(), accumulate=True)\n"
    )
    done = casebook("hunt", "script.py", "--python", f"{ssh} {sys.executable}", "--json", cwd=tmp_path)
    [fault] = json.loads(done.stdout)["faults"]
    assert (done.returncode, fault["location"], fault["proven"]) == (1, "script.py:3", True)
    assert "index_put" in (tmp_path / fault["reproducer"]).read_text()


def test_a_dropped_ssh_connection_is_inconclusive_and_ends_the_far_worker(project, quick_python, ssh):
    (hold := project / "hold").touch()
    command = [sys.executable, "-m", "casebook", "run", "one", "--json"]
    python = f"{ssh} {quick_python(HOLD_one=hold)}"
    runner = subprocess.Popen([*command, "--python", python], cwd=project, stdout=subprocess.PIPE)
    wait_until(hold.read_text, "the probe")
    worker = psutil.Process(int(hold.read_text()))
    next(child for child in psutil.Process(runner.pid).children() if child.name() == "ssh").kill()
    [finding] = json.loads(runner.communicate(timeout=60)[0])["findings"]
    assert (finding["verdict"], finding["cause"]) == ("inconclusive", "lost link")
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, "the worker's end")


@pytest.fixture
def slurm(daemon):
    if not (os.path.exists("/usr/sbin/slurmctld") and os.geteuid() == 0):
        pytest.skip("needs slurm-wlm, and root to start it")
    folder, host = Path(tempfile.mkdtemp()), socket.gethostname().split(".")[0]
    (folder / "munge.key").write_bytes(os.urandom(128))
    munge = [f"--{name}={folder}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
    daemon("/usr/sbin/munged", "--foreground", "--force", f"--key-file={folder}/munge.key", *munge)
    wait_until((folder / "munge.socket").exists, "munged")
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")  # a stand-in, so that jobs can ask for a GPU
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={getpass.getuser()}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:1 Features=gfx942
PartitionName=main Nodes=node Default=YES
""")
    environment = {"SLURM_CONF": str(folder / "slurm.conf")}
    daemon("/usr/sbin/slurmctld", "-D", env=os.environ | environment)
    daemon("/usr/sbin/slurmd", "-D", "-N", "node", env=os.environ | environment)
    state = ["sinfo", "--noheader", "--format=%T"]
    wait_until(
        lambda: subprocess.run(state, env=os.environ | environment, capture_output=True).stdout == b"idle\n", "Slurm"
    )
    yield environment
    shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.slow
def test_a_matrix_on_slurm_and_a_resume_that_repeats_only_what_is_missing(casebook, project, quick_python, slurm):
    (project / "stacks.toml").write_text(f"""
[slurm]
constraint = "gfx942"
[stacks.old]
python = {json.dumps(quick_python())}
[stacks.new]
python = {json.dumps(quick_python(EDGE=12))}
cases = ["one"]
[stacks.absent]
slurm.constraint = "gfx950"
cases = ["one"]
""")
    arguments = ["run", "one", "two", "--stacks", "stacks.toml", "--slurm", "--json"]
    done = casebook(*arguments, cwd=project, env=slurm)
    matrix = json.loads(done.stdout)
    verdicts = {run["name"]: [finding["verdict"] for finding in run["findings"]] for run in matrix["runs"]}
    assert (done.returncode, verdicts) == (1, {"old": ["clean", "clean"], "new": ["reproduced"]})
    assert ["refused one on absent" in problem for problem in matrix["problems"]] == [True]

    next(project.glob("runs/*-old-*/cases/two.json")).unlink()
    resumed = casebook(*arguments, "--resume", "--only", "old", "--only", "new", cwd=project, env=slurm)
    assert [line.split(" as ")[0] for line in resumed.stderr.splitlines() if "Submitted" in line] == [
        "Submitted two on old"
    ]
    assert len(json.loads(resumed.stdout)["findings"]) == 3


@pytest.mark.slow
def test_each_point_of_a_sweep_is_a_slurm_job(casebook, project, quick_python, slurm):
    arguments = ["run", "one", "--python", quick_python(EDGE=40), "--slurm", "--json"]
    done = casebook(*arguments, "--sweep", "size=50,30", cwd=project, env=slurm)
    assert (done.returncode, done.stderr.count("Submitted")) == (1, 2)

    resumed = casebook(*arguments, "--sweep", "size=50,30,20", "--resume", cwd=project, env=slurm)
    verdicts = {row["parameters"]["size"]: row["verdict"] for row in json.loads(resumed.stdout)["sweep"]}
    assert (resumed.stderr.count("Submitted"), verdicts) == (1, {50: "reproduced", 30: "clean", 20: "clean"})
