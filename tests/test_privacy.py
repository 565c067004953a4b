"""Secrets and addresses go. Versions, names of kernels, hashes and shapes stay."""

import json

import pytest

from casebook.privacy import scrub_strings, without_secrets
from casebook.project import ROOT

# Made up, and put together here so that no scanner takes this file for a leak.
RANDOM = "Zq7Xw3" * 20


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("401 for token {} (expired)", "hf_" + RANDOM[:34]),
        ("cut short: {}", "hf_" + "abcdefghijklmnopqrst"),
        ("'line\\n{}'", "ghp_" + RANDOM[:36]),
        ("{}", "github_pat_" + RANDOM[:82]),
        ("{}", "glpat-" + RANDOM[:20]),
        ("key {} is invalid", "sk-proj-" + RANDOM[:60]),
        ("{}", "AKIA" + RANDOM[:16].upper()),
        ("{}", "xoxb-12-34-" + RANDOM[:24]),
        ("jwt {} expired", f"eyJ{RANDOM[:20]}.eyJ{RANDOM[:30]}.{RANDOM[:43]}"),
        ("got {}", f"-----BEGIN RSA PRIVATE {'KEY'}-----\n{RANDOM}\n-----END RSA PRIVATE KEY-----"),
        ("cannot fetch https://{}@example.org/a.bin", "ada:hunter2"),
        ("postgres://{}@db:5432/x", "ada:p@ss/w#rd"),
        ("redis://{}@cache", ":hunter2"),
        ("https://example.org/a?token={}&n=1", RANDOM[:24]),
        ("https://example.org/a?X-Amz-Signature={}", "0a" * 32),
        ("WANDB_API_KEY={} was set", "0a" * 20),
        ("AWS_SECRET_ACCESS_KEY={}", RANDOM[:20] + "/+" + RANDOM[:18]),
        ('{{"password": "{}"}}', "two words"),
        ("login(password='{}')", "hunter2"),
        ("{{'Authorization': 'Bearer {}'}}", RANDOM[:30]),
        ("Authorization: Basic {}", "YWRhOmh1bnRlcg=="),
        ("HF_TOKEN={}", "abcdefghijklmnop"),
        ("the token is {}", RANDOM[:20]),
        ("curl -u {} example.org", "ada:hunter2"),
        ("proxy {}@example.org:3128", "ada:hunter2"),
        ("train.py --hub-token {} --epochs 3", RANDOM[:16]),
    ],
)
def test_a_secret_goes_and_its_sentence_stays(text, secret):
    assert without_secrets(text.format(secret)) == text.format("<secret>")
    assert without_secrets(text.format("<secret>")) == text.format("<secret>")


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("failed to connect to {}:29500", "10.0.0.7"),
        ("node-{} is down", "10.1.2.3"),
        ("log_{}_rank0.txt", "10.1.2.3"),
        ("from {}", "8.8.8.8"),
        ("driver {}", "172.16.5.4"),
        ("lost {}.", "192.168.1.20"),
        ("({}, 80)", "203.0.113.9"),
        ("NCCL INFO Using eth0:{}<0>", "172.17.0.2"),
        ("HTTPConnectionPool(host='{}', port=80)", "8.8.4.4"),
        ("http://{}/x", "3.1.2.4"),
        ("[{}]:29500", "2001:db8::8a2e:370:7334"),
        ("via {}%eth0", "fe80::1ff:fe23:4567:890a"),
        ("on {}", "fd00::1"),
        ("ether {}", "02:42:ac:11:00:02"),
        ("{}.ec2.internal", "ip-10-0-0-7"),
    ],
)
def test_an_address_goes(text, address):
    assert without_secrets(text.format(address)) == text.format("<address>")


@pytest.mark.parametrize(
    "text",
    [
        "tensorflow-rocm 2.14.0.600, and 6.4.0.1 too",
        "ROCm 10.0.0.1 on this host; driver version: 31.0.14.5; nvidia-cublas-cu12==12.4.5.8; cuBLAS 12.4.5.8",
        "Linux-6.6.87.2-microsoft-standard-WSL2, librocblas.so.10.1.2.3, 10.2.0.1+rocm",
        "Cijk_Ailk_Bljk_SB_MT64x32x8_SN_APM1_AF0EM1_ISA1201_SK3_WG16_4_1 _ZN2at6native18elementwise_kernelILi128E",
        "sha256 " + "0a" * 32 + ", commit e396b4898f459db094bfd60b876f419f77eb9f09",
        "shape [1, 3, 224, 224], x[2048::2], x[::2], c10::Half, 0000:03:00.0 at 12:34:56",
        "hf_hub_download, hf_DistilBert, APEXFusedAdam, task-specific-v2-configuration",
        "pad_token='<pad>', token=True, eos_token: 50256, max_tokens=100, unexpected token: something_unknown",
        "rocm/pytorch:latest@sha256:0a0a, PWD=/srv/a, tensorflow_rocm-2.14.0.1-cp311-none-any.whl",
        "password=None, HF_TOKEN=$HF_TOKEN, cache_key=3",
        "http://127.0.0.1:8188/a@b, 0.0.0.0:8000, git+https://example.org/a.git@v1, ssh://git@example.org/a",
    ],
)
def test_what_only_looks_like_one_stays(text):
    assert without_secrets(text) == text


def test_a_key_marks_its_value():
    data = {"api_key": "abc", "10.0.0.7": ["at 10.0.0.8"], "dtype": "float16"}
    assert scrub_strings(data) == {"api_key": "<secret>", "<address>": ["at <address>"], "dtype": "float16"}


def test_no_published_run_loses_anything():
    for path in (ROOT / "results").glob("*/**/*.*"):
        stored = json.loads(path.read_bytes())
        assert scrub_strings(stored, without_secrets, skip={"image/png"}) == stored, path


def test_no_file_of_a_run_holds_a_secret(project, casebook, quick_python):
    said = f"hf_{RANDOM[:34]} was refused by https://ada:hunter2@10.1.2.3/a"
    notebook = project / "notebooks/one.py"
    raising = notebook.read_text().replace("    if os.path", "    raise OSError(os.environ['SAID'])\n    if os.path")
    notebook.write_text(raising.replace('note = ""', 'note = ""\npassword = ""') + "print(note)\nraise OSError(note)\n")
    options = ["-p", f"note={said}", "-p", "password=hunter3", "--python", quick_python(SAID=said)]
    casebook("run", "one", *options, cwd=project)
    stored = "".join(path.read_text() for path in (project / "runs").rglob("*") if path.is_file())
    assert "<secret> was refused by https://<secret>@<address>/a" in stored
    assert [secret for secret in (RANDOM[:12], "hunter", "10.1.2.3") if secret in stored] == []
