"""The machine's own AMD GPUs in a paste. A target that a build merely lists is not one, and neither is the CPU."""

import re
from collections.abc import Iterator

from casebook.doctor.facts import Gpu
from casebook.doctor.pasted_text import Paste

# gfx000 is the CPU in old tools, and gfx11-generic or gfx110X names a family.
_ARCH = r"(?P<arch>gfx[1-9]\d{1,2}[0-9a-f])(?![0-9a-z])"
_ALONE = r"(?![a-z:+-]{0,20}['\"]?[,; ]{1,3}['\"]?gfx)"
_IS = r"['\"]? {0,40}[:=] {0,40}['\"]?"
# A value ends with its line, or with the next key where a web form has joined the lines.
_NAME = r"(?P<name>[^\n|\"]{0,80}?)(?= {0,80}(?:[\n|\"]|$|vendor[ _]|pcibusid|gpu\[|device type|nvidia driver))"
_PRODUCT = r"(?:radeon|instinct)[^\n,;:=|]{0,60}?"

_GPU_WORDS = re.compile(
    r"radeon|instinct|\b(navi|vega|rx|mi) ?\d\d|\br9\d00|ellesmere|polaris|aldebaran|arcturus", re.I
)
_CPU_WORDS = re.compile(r"ryzen|epyc|athlon|processor|\b(with|w/) radeon|eng sample|intel|nvidia", re.I)

# Lines that give one GPU's name, target or both.
_MENTIONS = [
    # TensorFlow
    rf"name: (?P<name>[^\n,]{{0,80}}), pci bus id: [\w:.]{{1,20}}(?:\) with amdgpu version ?: ?{_ARCH})?",
    rf"name: (?P<name>[^\n,:]{{0,80}}?) {{1,20}}rocm (?:amd ?gpu arch|amd gpu isa): {_ARCH}",
    rf"streamexecutor device \(\d+\): (?P<name>[^\n,]{{0,80}}), amdgpu isa version: {_ARCH}",
    rf"amdgpu version ?: ?{_ARCH}",
    # collect_env, torch's device properties, llama.cpp, ComfyUI, Ollama
    rf"gpu models and configuration *:[\s>]{{0,9}}(?:gpu 0: )?(?P<name>[^\n]{{0,80}}?)"
    rf"(?: ?\({_ARCH}|nogcnarch|\n|$| nvidia driver)",
    rf"name='(?P<name>[^\n']{{0,80}})', major=\d+, minor=\d+, gcnarchname='{_ARCH}",
    rf"(?P<name>amd {_PRODUCT})(?: \(|, | ){_ARCH}{_ALONE}",
    rf"device \d+: (?P<name>[^\n,]{{0,80}}), {_ARCH}{_ALONE}",
    r"device: cuda:\d+ (?P<name>[^\n:]{0,80}) :",
    rf"compute={_ARCH}",
    rf"gpu_type={_ARCH}",
    rf"using agent {_ARCH}",
    r"rocm\d {0,9}[:(] ?(?P<name>(?:amd |radeon )(?:[^\n,()]|\(tm\)){1,60})",
    # The tables of amd-smi, and lspci
    r"\| [0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d +(?P<name>[^\n|]{1,60})\|",
    r"advanced micro devices, inc\. \[amd/ati\] (?P<name>[^\n\[]{1,30}\[(?:radeon|instinct)[^\n\]]{0,80}\])",
    # Errors that name the device that they met
    rf"arch(?<![\w-]arch)(?<!supported arch)(?:itecture)? {{0,40}}: {{0,40}}{_ARCH}{_ALONE}",
    rf"gcnarchname{_IS}{_ARCH}",
    rf"name: {{0,40}}amdgcn-amd-amdhsa--{_ARCH}",
    rf"amdhsa--{_ARCH}[a-z:+-]{{0,20}} - \[(?:not )?found\]",
    rf"error: cannot read (?:(?!tensile).){{0,300}}tensilelibrary_lazy_{_ARCH}",
    r"system database file: ?[^\n]{0,200}?(?P<arch>gfx(?:9\d[0-9a-f]|1\d{3}))",
    # The fields of a bug report
    r"gpu(?<!\wgpu)s?(?: model(?: and memory)?)?(?:: {1,40}|[\n> ]{2,9})(?P<name>(?:amd |rx ?|radeon )[^\n,(]{1,60})",
    rf"gpu(?<!\wgpu)s?(?: model(?: and memory)?)?(?:: {{1,40}}|[\n> ]{{2,9}}){_ARCH}{_ALONE}",
]


def read_gpus(text: Paste) -> list[Gpu]:
    """The paste's GPUs, in the order of its fullest listing. A mention elsewhere adds no second card."""
    listings = [_rocminfo(text), _hipinfo(text), _smi(text), _enumerator(text)]
    gpus = max(listings, key=len).copy()
    for gpu in dict.fromkeys([*(gpu for listing in listings for gpu in listing), *_mentions(text)]):
        _merge(gpu, gpus)
    return gpus


def _merge(gpu: Gpu, gpus: list[Gpu]) -> None:
    for place, known in enumerate(gpus):
        if gpu.arch and known.arch:
            same = gpu.arch == known.arch
        else:
            same = _same_name(gpu, known) or (gpu.target is not None and gpu.target == known.target)
        if same:
            gpus[place] = Gpu(known.name or gpu.name, known.arch or gpu.arch)
            return
    # A name with no target, beside a target with no name, is one GPU that was printed in two places.
    halves = [place for place, known in enumerate(gpus) if not (known.name and gpu.name or known.arch and gpu.arch)]
    if len(gpus) == 1 and halves and not (gpu.target and gpus[0].target):
        gpus[0] = Gpu(gpus[0].name or gpu.name, gpus[0].arch or gpu.arch)
    elif gpu.target or not gpus:
        gpus.append(gpu)


def _same_name(one: Gpu, other: Gpu) -> bool:
    return bool(one.name and other.name and one.name.removeprefix("AMD ") == other.name.removeprefix("AMD "))


def _gpu_name(name: str) -> str | None:
    name = " ".join(name.split())
    return name if _GPU_WORDS.search(name) and not _CPU_WORDS.search(name) else None


def _rocminfo(text: Paste) -> list[Gpu]:
    """The GPUs in the output of rocminfo, even through grep, or of clinfo."""
    agents: dict[object, Gpu] = {}
    for match in text.find(rf"name(?<![a-z_]name)(?: ?:| ) {{0,60}}{_ARCH}"):
        after = text.lower[match.end() : match.end() + 400]
        marketing = re.search(rf"marketing name ?: {{0,40}}{_NAME}|(?<!ing )(?<!vendor )name ?:", after)
        name = None
        if marketing and marketing["name"]:
            name = _gpu_name(text.plain[match.end() + marketing.start("name") : match.end() + marketing.end("name")])
        # A report may hold the same output twice, and the agent's number tells that from a second card.
        number = re.search(r"agent (\d+)\W*$", text.lower[max(match.start() - 120, 0) : match.start()])
        agents[(number[1], match["arch"]) if number else match.start()] = Gpu(name, match["arch"])
    if agents:
        numbered = [gpu for key, gpu in agents.items() if isinstance(key, tuple)]
        return numbered or list(agents.values())[:64]
    names = text.find(rf"marketing name ?: {{0,40}}{_NAME}(?![\s>]{{0,99}}vendor name: *cpu)")
    return [Gpu(name) for match in names if (name := _gpu_name(text.as_written(match, "name")))][:64]


def _hipinfo(text: Paste) -> list[Gpu]:
    devices = {}
    for match in text.find(rf"device# {{0,60}}(?P<number>\d+)\s[^#]{{0,120}}?name: {{0,40}}{_NAME}"):
        arch = re.search(rf"gcnarchname: *{_ARCH}|device# +\d", text.lower[match.end() : match.end() + 6000])
        devices[match["number"]] = Gpu(_gpu_name(text.as_written(match, "name")), arch and arch["arch"])
    return [gpu for gpu in devices.values() if gpu != Gpu()]


def _smi(text: Paste) -> list[Gpu]:
    """`rocm-smi --showproductname` and `amd-smi static`, as text or JSON: a name, then its target."""
    names = [*text.find(rf"card series{_IS}{_NAME}"), *text.find(rf"market_name{_IS}{_NAME}")]
    archs = [*text.find(rf"gfx version{_IS}(gfx\w{{3,5}})"), *text.find(rf"target_graphics_version{_IS}(gfx\w{{3,5}})")]
    archs += text.find(r"0x[0-9a-f]{4},? {1,9}\d{1,6} {1,9}(gfx\w{3,5})") if text.first("gfx ver") else []  # --showhw
    gpus: list[Gpu] = []
    for match in sorted(names + archs, key=re.Match.start)[:128]:
        if "name" in match.groupdict():
            gpus.append(Gpu(_gpu_name(text.as_written(match, "name"))))
        elif gpus and not gpus[-1].arch:
            gpus[-1] = Gpu(gpus[-1].name, _smi_arch(match[1]))
        else:
            gpus.append(Gpu(arch=_smi_arch(match[1])))
    return [gpu for gpu in gpus if gpu != Gpu()]


def _smi_arch(printed: str) -> str | None:
    # Some releases of the SMI tools print the stepping as two decimal digits: gfx11000 for gfx1100.
    if padded := re.fullmatch(r"(gfx(?:9|1\d)0)(\d\d)", printed):
        return f"{padded[1]}{int(padded[2]):x}"
    return printed if re.fullmatch(_ARCH, printed) else None


def _enumerator(text: Paste) -> list[Gpu]:
    """The bare targets that `rocm_agent_enumerator`, `amdgpu-arch` and `offload-arch` print, one to a line."""
    lines = r"(?:[\n> ]{1,9}gfx[0-9a-f]{3,4}[a-z:+-]{0,20}){1,64}"
    outputs = [text.first(rf"{command}[^\n]{{0,9}}({lines})") for command in ("_enumerator", "pu-arch", "ad-arch")]
    outputs.append(re.fullmatch(rf"({lines})\s*", "\n" + text.lower[:2000]))
    listed = next((output[1] for output in outputs if output and output[1].lstrip(" ")[0] == "\n"), "")
    return [Gpu(arch=match["arch"]) for match in re.finditer(_ARCH, listed)]


def _mentions(text: Paste) -> Iterator[Gpu]:
    patterns = _MENTIONS.copy()
    if text.first("miopen") or text.first("hiprtc"):
        # A run-time compile is for the GPU at hand; a build's is not.
        patterns.append(rf"when compiling for {_ARCH}")
    for pattern in patterns:
        for match in {match[0]: match for match in text.find(pattern)}.values():
            groups = match.groupdict()
            name = _gpu_name(text.as_written(match, "name")) if "name" in groups else None
            if name or groups.get("arch"):
                yield Gpu(name, groups.get("arch"))
