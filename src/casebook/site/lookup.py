"""The data behind the two things that a reader can ask of the site: "what is this error?" and "what affects me?"."""

import json
import re
from dataclasses import asdict, astuple
from typing import Any

from casebook.cases import Case
from casebook.cases.error_index import BY_KIND, IndexEntry, entries
from casebook.current_release import ROCM
from casebook.doctor import advice, circumstances, error_lines, matcher, pasted_text
from casebook.products import product_table
from casebook.site.standings import HEADINGS, Placing, conditions_of
from casebook.site.tables import Tables
from casebook.worker.machine import INTEGRATED

# The ways in which people say one thing. The search by symptom adds the key, in a query and in the book.
_SYNONYMS = {
    "oom": r"oom|out of (?:\w+ )?memory|(?:not enough|no more|runs? out of) v?ram|vram"
    r"|not fit in (?:the )?(?:share|gpu|memory)",
    "crash": r"seg ?faults?|segmentation faults?|sigsegv|crash\w*|core dump\w*|abort\w*|dies|died|killed",
    "segfault": r"seg faults?|segmentation faults?|sigsegv|access violation",
    "slow": r"slow\w*|sluggish|takes? (?:\w+ )?(?:long|forever|ages|minutes)|performance",
    "hang": r"hang(?:s|ing)?|hung|freez\w+|frozen?|stuck|stop(?:s|ped) answering|gpu reset",
    "nan": r"nans?|inf|infinit\w+|diverg\w+|blows? up|explod\w+",
    "wrong": r"wrong\w*|incorrect|garbage|gibberish|nonsense|corrupt\w*|garbled|noise|glitch\w*|artifacts",
    "picture": r"images?|pictures?|photos?",
    "unseen": r"(?:not|isn t) (?:detected|found|seen|recogni[sz]ed|used|using|available)"
    r"|ignores?|(?:found |sees )?no (?:gpu|device)",
    "load": r"load(?:s|ed|ing)?|reach the gpu",
    "product": r"products?|matmul|gemm|matrix multipl\w+",
    "convolution": r"conv(?:[123]d|olutions?)?",
    "layernorm": r"layer ?norm",
}
_FILLER = """a an the my i it its is are was be in on of at to for with and or but when while after during why how what
    do does get gets got give gives turn turns go goes become becomes come comes out keep keeps very too so all some
    result results value values output outputs problem issue error amd rocm gpu card radeon rx xt xtx"""


def _script(name: str, data: Any) -> str:
    """A script that sets a global to this data. A book opened from disk could not fetch JSON."""
    return f"window.{name} = {json.dumps(data, separators=(',', ':'))};\n"


def errors_script(cases: list[Case]) -> str:
    """The index, then every rule by which `doctor` reads a text against it. diagnose.js has no rule of its own."""
    rules = {
        "lookAlikes": pasted_text.LOOK_ALIKES,
        "escapes": list(pasted_text.ESCAPES.items()),
        "entity": pasted_text.ENTITY.pattern,
        "windowsPath": pasted_text.WINDOWS_PATH.pattern,
        "asides": [aside.pattern for aside in pasted_text.ASIDES],
        "colour": pasted_text.COLOUR.pattern,
        "longestQuote": pasted_text.LONGEST_QUOTE,
        "circumstances": {
            name: asdict(found) | {"patterns": found.patterns_with(found.calls)}
            for name, found in circumstances.definitions().items()
        },
        "large": pasted_text.LARGE,
        "model": circumstances.MODEL,
        "modelTargets": circumstances.model_targets(),
        "optionalTopics": matcher.OPTIONAL_TOPICS,
        "questions": advice.QUESTIONS,
        "answers": {kind: circumstances.names_of(kind) for kind in ("program", "system")}
        | {"gpu": list(product_table().targets)},
        "loneTarget": circumstances.LONE_TARGET,
        "integrated": sorted(INTEGRATED),
        "errorKinds": error_lines.KINDS,
        "echo": error_lines.ECHO,
        "quiet": error_lines.QUIET,
        "chatter": error_lines.CHATTER,
        "fewLines": error_lines.FEW_LINES,
        "frame": error_lines.FRAME,
        "sourceLine": error_lines.SOURCE_LINE,
        "plumbing": error_lines.PLUMBING,
        "scene": {"reach": error_lines.SCENE_REACH, "line": error_lines.SCENE_LINE, "frames": error_lines.SCENE_FRAMES},
        "slot": advice.SLOT,
        "sentenceEnd": advice.SENTENCE_END,
        "mostSteps": advice.MOST_STEPS,
        "advice": [asdict(step) for step in advice.all_advice()],
        "unknown": _entry(matcher.UNKNOWN),
        "targetUnknown": advice.TARGET_UNKNOWN,
        "phraseLengths": matcher.PHRASE_LENGTHS,
        "byKind": BY_KIND,
        "loneName": matcher.LONE_NAME,
        "mostForAPhrase": matcher.MOST_FOR_A_PHRASE,
    }
    search = {
        "synonyms": _SYNONYMS,
        "filler": _FILLER.split(),
        "cards": {arch: target.products for arch, target in product_table().targets.items()},
    }
    symptoms = {case.name: _symptom(case) for case in cases if case.kind != "lesson"}
    index = [_entry(entry) for entry in entries(cases)]
    data = {"casebookErrors": index, "casebookRules": rules, "casebookCases": symptoms, "casebookSearch": search}
    return "".join(map(_script, data, data.values()))


def _entry(entry: IndexEntry) -> dict[str, Any]:
    return entry.model_dump() | {"cases": entry.cases, "refines": entry.refines}


def _symptom(case: Case) -> dict[str, str]:
    """A case as the search by symptom reads it. Its `words` leave out such as "no NaN"."""
    notes = [report.note for report in case.reports if report.verdict == "reproduced"]
    texts = [case.title, case.symptom, case.keywords, case.name, *notes, case.group or ""]
    words = re.sub(r" no (?!gpu)\w+", "", pasted_text.words_of(" ".join(texts)))
    return {"title": case.title, "symptom": case.symptom, "words": words}


def picker_script(evidence: Tables) -> str:
    standings, answers = evidence.standings, dict[Placing, int]()

    def letter(case: Case, arch: str, rocm: str) -> str:
        return chr(ord("a") + answers.setdefault(standings.answers[case.name, arch][rocm], len(answers)))

    # One letter for each case keeps thousands of pairs small.
    grid = {
        arch: ["".join(letter(case, arch, rocm) for case in standings.faults) for rocm in standings.releases]
        for arch in standings.gpus
    }
    data = {
        "gpus": standings.gpus,
        "releases": standings.releases,
        "current": ROCM,
        "headings": HEADINGS,
        "cases": [_described(case, evidence) for case in standings.faults],
    }
    return _script("casebookPicker", data | {"answers": list(map(astuple, answers)), "grid": grid})


def _described(case: Case, evidence: Tables) -> dict[str, str]:
    return {
        "name": case.name,
        "title": case.title,
        "conditions": conditions_of(case),
        "affected": case.affected,
        "workaround": case.workaround or "None is known.",
        "fixed_in": evidence.fix_for_a_card(case),
    }
