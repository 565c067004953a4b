"""Takes secrets, network addresses and this machine's names out of whatever is stored, reported or published."""

import ipaddress
import re
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from casebook.worker.privacy import without_names

SECRET, ADDRESS = "<secret>", "<address>"

# These detectors of detect-secrets miss a secret's end, are slow, or take words and versions for secrets.
_REPLACED = [f"{name}Detector" for name in ("Artifactory", "BasicAuth", "IPPublic", "Npm", "OpenAI", "PrivateKey")]
# What that library lacks, by the prefix that each issuer gives its tokens.
_TOKENS = [
    r"(?:hf|api_org)_[A-Za-z0-9]{16,}",
    r"(?:github_pat|wandb_v1|dckr_pat|npm|gsk|r8)_(?=\w{0,99}\d)(?=\w{0,99}[A-Z])\w{27,}",
    r"(?<![a-z]{2})(?:sk|nvapi|xai|xapp)-(?=[\w-]{0,99}\d)(?=[\w-]{0,99}[A-Za-z0-9]{16})[\w-]{20,}",
    r"sk-(?:ant|proj|svcacct|or)-[\w-]{20,}|AIza[\w-]{35}|ya29\.[\w.-]{20,}|AKCp\w{60,}",
    r"(?s)-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----.*?(?:-----END [A-Z0-9 ]*-----|\Z)",
]
_IS = r"""(?:\\?["']\]?)?[ \t]*[=:][ \t]*b?(?P<quote>\\?["'])?"""
_ANY_VALUE = r"""(?!(?:none|null|true|false)\b|[<*${=:])(?(quote)[^\n"'\\]+|[^\s"'\\,;]+)"""
# A token is also a piece of text in a language model, so one counts only if it looks random.
_RANDOM_VALUE = r"(?=[\w+/%.~-]*(?:\d|(?-i:[a-z][A-Z]+[a-z]+[A-Z])))(?=[\w+/%.~-]*[a-z])[\w+/%.~-]{12,}=*"
_PASSWORDS = r"(?:pass(?:word|wd|phrase)|(?:db|key)_pass|secret|(?:api|access|secret|private|account)[_-]?key)"
_KEYS = r"(?:token|credentials?|auth|[_-]key|[?&](?:key|sig)|[?&][\w-]{0,9}signature)"
_AFTER_A_LABEL = [
    rf"{_PASSWORDS}{_IS}(?P<value>{_ANY_VALUE})",
    rf"{_KEYS}{_IS}(?P<value>{_RANDOM_VALUE})",
    r"--[\w-]{0,20}(?:password|secret|token|key) +(?P<value>(?=\S*\d)[^\s<-]\S{5,})",
    rf"authorization{_IS}(?:\w+ )?(?P<value>[\w+/.~-]{{8,}}=*)",
    rf"\b(?:bearer|token|token is|api key|api key is) [\"']?(?P<value>(?=\S{{16}}){_RANDOM_VALUE})",
    rf"(?-i:\b(?!(?:PAD|EOS|BOS|UNK)_)[A-Z_]+_TOKEN){_IS}(?P<value>[\w.-]{{12,}})",
    r"\bpwd=(?P<value>(?![a-z]:)[^\s/~.<;\"'][^\s;\"']*)",
    r"(?:\bcurl .{0,200}-u|--user) +(?P<value>[a-z][^\s:]*:[^\s$]\S*)",
    r"(?<![\w:/<.-])(?P<value>[\w.-]+:[^\s:@/<]{3,100})@(?!sha256:)(?=[\w-]+[.:]\w)",
    r"\bcookie: *(?P<value>[\w-]+=[^\n\"']+)",
    # Whatever stands before a URL's host. A password may hold a slash or an @, but a port is no password.
    r"://(?!git@)(?P<value>[^\s/:]*:(?!\d+[/\"'])[^\s]{1,300}|[^\s/<\"']+)@(?=[\w<\[])",
]

_IPV4 = re.compile(r"(?:(?<![a-zA-Z\d.])|(?<=\\[nt]))\d{1,3}(?:\.\d{1,3}){3}(?![a-zA-Z\d+]|\.\d)")
_IPV6 = re.compile(
    r"(?<![\w:])(?:[23][0-9a-f]{3}(?::[0-9a-f]{1,4}){1,7}|f[c-e][0-9a-f]{2})(?::[0-9a-f:]*[0-9a-f])?(?!\w)", re.I
)
_HARDWARE_ADDRESS = re.compile(r"(?<![\w:])[0-9a-f]{2}(?::[0-9a-f]{2}){5}(?![\w:])", re.I)
_EC2_HOST = re.compile(r"\b(?:ip|ec2)(?:-\d{1,3}){4}\b")
_BEFORE_A_VERSION = re.compile(
    r"(?:[<>~]=|version|release|driver|firmware|kernel|linux|adrenalin|torch|tensorflow|miopen|rocm|\bv|\bhip|\bcuda|cu1\d"
    r"""|(?:\blib|(?:hip|roc|cu)(?:blas|dnn|fft|rand|rtc|solver|sparse))[a-z\d-]*)["']?[ :=(_-]*["']?\Z""",
    re.I,
)
_VERSION_KEYS = ("packages", "libraries", "rocm", "hip", "driver", "version")
_NETWORK = re.compile(
    r"://|@|\d:\d{2,5}\b|connect|socket|host|addr|\bip\b|inet|peer|server|\bport|reach|resolv|refus|route|proxy|ssh"
    r"|dns|\bping\b|node|master|timed out",
    re.I,
)


def scrub(text: str) -> str:
    """Remove this machine's names, and any secret, from text that was made here."""
    return without_names(without_secrets(text))


def scrub_strings(data: Any, clean: Callable[[str], str] = scrub, skip: Collection[str] = ()) -> Any:
    """Plain data with `clean` applied to each string, but for the values of the keys in `skip`."""
    if isinstance(data, dict):
        return {
            without_secrets(key) if isinstance(key, str) else key: (
                item
                if key in skip or _is_version(key, item)
                else scrub_strings(_unless_labelled(key, item), clean, skip)
            )
            for key, item in data.items()
        }
    if isinstance(data, list | tuple):
        return [scrub_strings(item, clean, skip) for item in data]
    return clean(data) if isinstance(data, str) else data


def without_secrets(text: str) -> str:
    """Remove tokens, keys, passwords and network addresses. It suits a stranger's text too."""
    if len(text) < 7:
        return text
    for pattern in _token_patterns():
        text = pattern.sub(SECRET, text)
    for pattern in _label_patterns():
        text = pattern.sub(_without_value, text)
    text = _IPV6.sub(_without_ipv6, _IPV4.sub(_without_ipv4, text))
    return _HARDWARE_ADDRESS.sub(ADDRESS, _EC2_HOST.sub(ADDRESS, text))


@cache
def _token_patterns() -> list[re.Pattern[str]]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class as all_detectors

    known: dict[str, type] = all_detectors()
    detectors = [it for it in known.values() if it.__name__ not in _REPLACED]
    found = [pattern for detector in detectors for pattern in getattr(detector, "denylist", ())]
    # A detector stops once it is sure, which may be before the token's end.
    whole = [re.compile(rf"(?<![A-Za-z]{{8}})(?:{it.pattern})[\w-]*(?:\.[\w-]{{20,}})?", it.flags) for it in found]
    return [*map(re.compile, _TOKENS), *whole]


@cache
def _label_patterns() -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.I) for pattern in _AFTER_A_LABEL]


def _is_version(key: object, value: Any) -> bool:
    """Whether a key such as `rocm` or `packages` marks four numbers, or a table of them, as versions."""
    values = value.values() if isinstance(value, dict) else [value]
    return key in _VERSION_KEYS and all(isinstance(it, str) and re.fullmatch(r"\d[\w.+~:-]{0,50}", it) for it in values)


def _unless_labelled(key: object, value: Any) -> Any:
    """A key such as `password` marks its value as a secret."""
    labelled = (
        [pattern.search(f'{key}="{value[:40]}') for pattern in _label_patterns()] if isinstance(value, str) else []
    )
    is_secret = any(found and found.start() < len(str(key)) for found in labelled)
    return SECRET if is_secret else value


def _without_value(found: re.Match[str]) -> str:
    return found.string[found.start() : found.start("value")] + SECRET + found.string[found.end("value") : found.end()]


def _without_ipv4(found: re.Match[str]) -> str:
    """Remove IPv4 addresses. The words beside four numbers, or else their size, tell a version such as 6.4.0.1."""
    try:
        address = ipaddress.IPv4Address(found[0])
    except ValueError:
        return found[0]
    before = found.string[max(found.start() - 60, 0) : found.start()].rpartition("\n")[2]
    after = found.string[found.end() : found.end() + 30].partition("\n")[0]
    first, second, *_ = address.packed
    is_named = _BEFORE_A_VERSION.search(before) and not re.match(r":\d", after)
    looks_like_one = before.endswith("==") or (first < 10 and second < 30 and len(set(address.packed)) > 1)
    is_version = first < 40 and (is_named or (looks_like_one and not _NETWORK.search(before[-40:] + found[0] + after)))
    return found[0] if is_version or address.is_loopback or address.is_unspecified else ADDRESS


def _without_ipv6(found: re.Match[str]) -> str:
    try:
        ipaddress.IPv6Address(found[0])
    except ValueError:
        return found[0]
    return ADDRESS
