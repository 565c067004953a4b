"""Names go, and words and code stay."""

import pytest

from casebook.worker import privacy


@pytest.fixture
def scrub_as(monkeypatch):
    def scrub(user, host, text):
        monkeypatch.setattr("getpass.getuser", lambda: user)
        monkeypatch.setattr("platform.node", lambda: host)
        privacy._rules.cache_clear()
        return privacy.without_names(text)

    yield scrub
    privacy._rules.cache_clear()


@pytest.mark.parametrize(("user", "host"), [("max", "stack"), ("stack", "max"), ("fp16", "gfx1201")])
@pytest.mark.parametrize(
    "text",
    [
        "The stack is wrong in fp16 on gfx1201: max error 3, min/max/mean",
        "stack = case.stack('torch'); y = torch.stack(x).max() / max(a, b) @ stack",
        "rows = { min = 1, max = 9 }",
        "/opt/rocm/include/reduce_max.h:12 and /src/stack.py:1234 and <python>/lib/stack/max/a.py",
        "https://example.org/docs/max/stack",
    ],
)
def test_words_and_code_stay(scrub_as, user, host, text):
    assert scrub_as(user, host, text) == text


@pytest.mark.parametrize(("user", "host"), [("max", "stack"), ("j.doe2", "lab-7")])
@pytest.mark.parametrize(
    "text",
    [
        "/tmp/torchinductor_{user}/ab/c.py, $TMP/torchinductor_{user}",
        "/scratch/{user}/run and /tmp/miopen-{user}-3/x and D:\\data\\{user}\\x",
        "{user}@{host}: USER={user} uid=1000({user})",
        "{host}:4021:4021 [0] NCCL INFO",
        "COMPUTERNAME={host} \\\\{host}\\share",
    ],
)
@pytest.mark.parametrize("spell", [str.lower, str.upper])
def test_names_go(scrub_as, user, host, text, spell):
    said = text.format(user=spell(user), host=spell(host))
    assert scrub_as(user, f"{host}.example.org", said) == text.format(user="<user>", host="<host>")


def test_a_name_that_is_no_word_goes_from_anywhere(scrub_as):
    assert scrub_as("max", "desktop-4f2k", "lost DESKTOP-4F2K, log_desktop-4f2k.txt") == "lost <host>, log_<host>.txt"
