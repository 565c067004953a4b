// What `casebook doctor` makes of a text, step for step as in casebook/doctor/. Every rule comes from errors-data.js.
// tests/site/test_lookup.py holds the two to the same answers.
window.casebookDiagnose = (() => {
  const rules = () => window.casebookRules;
  const search = (pattern, text) => new RegExp(pattern, "d").exec(text);
  const squeeze = (text) => text.toLowerCase().replace(/[^a-z0-9]/g, "");
  const wordsOf = (text) => ` ${(text.toLowerCase().match(/[a-z0-9]+/g) || []).join(" ")} `;

  function lineAt(text, place) {
    const longest = rules().longestQuote;
    let start = place ? text.lastIndexOf("\n", place - 1) + 1 : 0;
    if (place - start > longest / 2) start = place - Math.floor(longest / 3);
    const end = text.indexOf("\n", place);
    return text.slice(start, Math.min(start + longest, end < 0 ? text.length : end)).trim().replace(/\s+/g, " ");
  }

  // pasted_text.py
  class Paste {
    constructor(raw) {
      const unescape = (entity) => new DOMParser().parseFromString(`<body>${entity}`, "text/html").body.textContent;
      raw = raw.replace(new RegExp(rules().entity, "g"), unescape);
      for (const [lookAlike, plain] of Object.entries(rules().lookAlikes)) raw = raw.replaceAll(lookAlike, plain);
      raw = raw.replace(/[^\x00-\x7f]/g, "");
      for (const [escaped, plain] of rules().escapes) {
        if (!(escaped === "\\n" && search(rules().windowsPath, raw))) raw = raw.replaceAll(escaped, plain);
      }
      for (const pattern of [...rules().asides, rules().colour]) raw = raw.replace(new RegExp(pattern, "g"), "");
      this.plain = raw.replace(/[\x00-\x08\x0e-\x1f\x7f*`]/g, "").replace(/[\t\v\f]/g, " ").replaceAll("\r", "\n");
      this.lower = this.plain.toLowerCase();
      this.squeezed = squeeze(this.lower);
    }

    // Where a message begins in the plain text, or -1.
    placeOf(message) {
      const code = message.toLowerCase();
      if (/^-?(0x[0-9a-f]+|\d+)$/.test(code)) return this.lower.search(`(?<![\\w.])${code}(?![\\w?]|\\.\\d)`);
      const parts = message.split("…").map(squeeze);
      let letters = parts.every(Boolean) ? this.squeezed.search(parts.join(".{0,12}")) : -1;
      if (letters < 0) return -1;
      for (const word of this.lower.matchAll(/[a-z0-9]+/g)) {
        if (letters < word[0].length) return word.index + letters;
        letters -= word[0].length;
      }
    }

    says = (message) => this.placeOf(message) >= 0;
  }

  // circumstances.py. A context is { names, target }.
  class Circumstances {
    constructor(text, context = { names: [], target: null }, shared = null) {
      Object.assign(this, { text, context, answers: {} });
      this.shared = shared ?? { sightings: {}, printed: printedTargets(text) };
      const { printed } = this.shared;
      const isIntegrated = (target) => rules().integrated.includes(target);
      const given = context.target;
      this.targets = !given ? printed : [given, ...(isIntegrated(given) ? [] : printed.filter(isIntegrated))];
      const cards = this.targets.filter((target) => !isIntegrated(target));
      const candidates = cards.length ? cards : this.targets;
      this.target = candidates.length === 1 ? candidates[0] : null;
    }

    supposing(answer) {
      const { names, target } = this.context;
      const context = answer in rules().circumstances ? { names: [...names, answer], target } : { names, target: answer };
      return new Circumstances(this.text, context, this.shared);
    }

    hold(conditions) {
      return conditions.every((condition) => condition.split("|").some((name) => this.holds(name.replace("!", "")) !== name.startsWith("!")));
    }

    holds(name) {
      return (this.answers[name] ??= this.context.names.includes(name) || this.isShown(name));
    }

    isShown(name) {
      const { patterns, targets, when, kind } = rules().circumstances[name];
      if (kind === "part") return name === this.part();
      if (kind && this.context.names.some((given) => given !== "other" && rules().circumstances[given].kind === kind)) return false;
      const seen =
        !(patterns.length + targets.length || kind) ||
        targets.some((target) => this.targets.includes(target)) ||
        (!(targets.length && this.context.target) && Boolean(this.sighting(name)));
      return seen && this.hold(when);
    }

    sighting(name) {
      const { patterns, near } = rules().circumstances[name];
      const first = () => patterns.reduce((found, pattern) => found || search(pattern, (near ? this.scene() : this.text).lower), null);
      return (this.shared.sightings[name] ??= first() || false);
    }

    scene = () => (this.shared.scene ??= new Paste(sceneOf(this.text)));

    part() {
      const lineOf = (name) => this.scene().lower.slice(0, this.sighting(name).index).split("\n").length;
      const seen = Object.keys(rules().circumstances).filter((name) => rules().circumstances[name].kind === "part" && this.sighting(name));
      return seen.sort((a, b) => lineOf(a) - lineOf(b))[0];
    }

    word(slot) {
      if (slot === "part") return rules().circumstances[this.part()]?.label ?? "";
      const seen = this.sighting(slot);
      return seen ? (rules().circumstances[slot].near ? this.scene() : this.text).plain.slice(...seen.indices[1]) : "";
    }

    knows(kind) {
      const isTold = kind === "program" && this.context.names.some((name) => rules().circumstances[name].kind === "layer");
      return isTold || this.hold([[...rules().answers[kind], `${kind}-implied`].join("|")]);
    }
  }

  function printedTargets(text) {
    const all = (pattern, within) => [...within.matchAll(new RegExp(pattern, "g"))];
    const targets = all(rules().loneTarget, text.lower).flatMap((match) => (match[1] ? [`gfx${match[1]}`] : []));
    const models = targets.length ? [] : all(rules().model, text.lower.slice(0, rules().large));
    return [...new Set([...targets, ...models.map((match) => rules().modelTargets[match[1] + match[2]]).filter(Boolean)])];
  }

  // error_lines.py
  function sceneOf(text) {
    const { reach, line: longest, frames: most } = rules().scene;
    const last = text.plain.trimEnd().split("\n").at(-1);
    const [line, quoted] = failure(text, () => false, true) ?? [last, last];
    const place = text.plain.lastIndexOf(line);
    const before = text.plain.slice(Math.max(place - reach, 0), place).replace(new RegExp(rules().sourceLine, "g"), "$1 ").split("\n").reverse();
    const after = text.plain.slice(place + line.length, place + line.length + reach).split("\n").slice(1);
    const isFrame = (one) => search(rules().frame, one.toLowerCase()) && !search(rules().plumbing, one.toLowerCase());
    const [above, below] = [before.filter(isFrame), after.filter(isFrame)];
    const frames = above.length && !after.slice(0, 4).join("").toLowerCase().includes("most recent call first") ? above : below;
    return [line.length > longest ? quoted : line, ...after.slice(0, 2), ...frames.slice(0, most)].map((one) => one.slice(0, reach)).join("\n");
  }

  function failure(text, isKnown, acceptEcho) {
    const lines = text.plain.split("\n").reverse();
    for (const echoesToo of new Set([false, acceptEcho])) {
      for (const kind of rules().errorKinds.map((pattern) => new RegExp(pattern))) {
        for (const line of lines) {
          const lower = line.toLowerCase();
          const found = kind.exec(lower);
          if (!found || search(rules().quiet, lower.slice(Math.max(found.index - 200, 0), found.index + found[0].length))) continue;
          const quoted = lineAt(line, found.index);
          if (search(rules().chatter, quoted.toLowerCase()) || isKnown(quoted)) continue;
          if (echoesToo || !search(rules().echo, quoted.toLowerCase())) return [line, quoted];
        }
      }
    }
  }

  // matcher.py. A match is its entry, with the `line` that showed it.
  const stops = (entry) => !entry.harmless && !entry.survived;
  const isSilenced = (entry, shown) => entry.unless.some((name) => shown.hold([name]));
  const belongsTo = (line, messages) => messages.some((one) => new Paste(line).says(one) || wordsOf(one).includes(wordsOf(line)));

  function lineWithASign(text, isExcused) {
    const mostSigns = 100;
    for (const pattern of rules().circumstances["failure-sign"].patterns) {
      for (const seen of [...text.lower.matchAll(new RegExp(pattern, "g"))].slice(0, mostSigns)) {
        const line = lineAt(text.plain, seen.index);
        const isQuiet = search(`${rules().quiet}|${rules().chatter}`, line.toLowerCase().replaceAll("nccl warn", ""));
        if (!isQuiet && !isExcused(line)) return line;
      }
    }
  }

  function lineOfTrouble(text, isExcused) {
    let lines = text.plain.split("\n").filter((line) => line.trim());
    if (lines.length > rules().fewLines) lines = lines.slice(-1).filter((line) => !search(rules().quiet, line.toLowerCase()));
    const words = rules().circumstances["trouble-word"].patterns.join("|");
    return lines.map((line) => lineAt(line, 0)).find((line) => search(words, line.toLowerCase()) && !search(rules().chatter, line.toLowerCase()) && !isExcused(line));
  }

  function sighting(entry, text, shown) {
    if (entry.line_shows) return;
    const message = entry.strings.find(text.says);
    if (message && entry.also.every(text.says)) {
      const place = text.placeOf(message);
      return { message, place, line: lineAt(text.plain, place) };
    }
    const names = entry.shown_by.find((names) => shown.hold(names) && shown.sighting(names[0]));
    if (!names) return;
    const seen = shown.sighting(names[0]);
    const line = lineAt(text.plain, seen.index + seen[0].length - 1);
    return { message: line, line, place: seen.index };
  }

  function sightings(text, shown) {
    const found = new Map();
    for (const entry of window.casebookErrors) {
      const seen = sighting(entry, text, shown);
      if (!seen || isSilenced(entry, shown)) continue;
      const general = !entry.harmless && entry.refines.find((name) => found.has(name));
      const sharper = window.casebookErrors.filter((other) => other.refines.includes(entry.id)).flatMap((other) => other.cases);
      const own = { id: general || entry.id, sharpened_by: general && entry.id, cases: entry.cases.filter((name) => !sharper.includes(name)) };
      found.set(own.id, { ...entry, ...seen, ...own });
    }
    return [...found.values()];
  }

  function pastStartUp(found, text, shown) {
    const ready = shown.sighting("started");
    const early = found.filter((match) => ready && match.place < ready.index && rules().optionalTopics.includes(match.topic));
    if (!early.length) return text;
    const rest = new Paste(text.plain.slice(ready.index));
    for (const match of early) match.survived ||= !match.lasting && !rest.says(match.message);
    return rest;
  }

  function causesOf(found) {
    const causes = Object.fromEntries(found.map((match) => [match.id, match.explained_by.find((id) => found.some((other) => other.id === id))]));
    const stopping = found
      .filter((match) => stops(match) && !causes[match.id])
      .sort((a, b) => a.last_resort - b.last_resort || a.follows - b.follows || (a.follows ? a.place - b.place : 0));
    for (const match of stopping.slice(1)) {
      if (match.follows || match.last_resort || (match.topic === stopping[0].topic && !match.cases.length)) causes[match.id] = stopping[0].id;
    }
    const root = (id) => found.reduce((name) => causes[name] || name, id);
    return [...new Set([...stopping, ...found])]
      .filter((match) => !causes[match.id])
      .map((match) => ({ ...match, symptoms: found.filter((other) => causes[other.id] && !other.harmless && root(other.id) === match.id) }));
  }

  function typed(text) {
    const phrase = text.plain.trim();
    const [shortest, longest] = rules().phraseLengths;
    if (phrase.includes("\n") || phrase.length < shortest || phrase.length > longest || search(rules().loneName, phrase.toLowerCase())) return [];
    const words = wordsOf(phrase.replace(/(?<=\.so)[.\d]+/g, ""));
    const found = window.casebookErrors.filter((entry) => entry.topic !== rules().byKind).flatMap((entry) => {
      const [string] = entry.strings.filter((one) => wordsOf(one).includes(words)).sort((a, b) => a.length - b.length);
      return string ? [{ ...entry, line: string, place: 0 }] : [];
    });
    if (found.length > rules().mostForAPhrase) return [];
    const telling = found.filter((match) => !match.harmless && !match.last_resort);
    return (telling.length ? telling : found).sort((a, b) => a.line.length - b.line.length);
  }

  function explain(text, shown) {
    const found = sightings(text, shown);
    const rest = pastStartUp(found, text, shown);
    let matches = causesOf(found);
    if (!matches.length) matches = typed(text);
    if (!matches.some(stops)) {
      const isMatched = (id) => matches.some((match) => match.id === id);
      const known = window.casebookErrors.filter((entry) => [entry.id, ...entry.explained_by].some(isMatched)).flatMap((entry) => entry.strings);
      const acceptEcho = matches.every((match) => match.harmless);
      const isExcused = (line) => {
        const ofLine = new Circumstances(new Paste(line));
        return ofLine.hold(["routine-line"]) || (belongsTo(line, known) && !(acceptEcho && ofLine.hold(["process-crashed"])));
      };
      let line = failure(rest, isExcused, acceptEcho)?.[1] || (acceptEcho && lineWithASign(rest, isExcused));
      if (!line && !matches.length && shown.hold(["unfinished-work"])) line = lineOfTrouble(rest, isExcused);
      if (line) {
        const ofLine = new Circumstances(new Paste(line));
        const family = window.casebookErrors.find((entry) => entry.line_shows && ofLine.hold([entry.line_shows]) && !isSilenced(entry, shown));
        matches.push({ ...(family ?? rules().unknown), line });
      } else if (!matches.length && text.plain.length <= rules().longestQuote && shown.hold(["worked-before"])) {
        matches.push({ ...window.casebookErrors.find((entry) => entry.id === "worked-before"), line: text.plain.trim().replace(/\s+/g, " ") });
      }
    }
    matches.sort((a, b) => a.harmless - b.harmless || a.survived - b.survived);
    const wentOn = (match) => ["started", "work-finished"].some((name) => shown.sighting(name).index > match.place);
    return matches.map((match) => ({ ...match, survived: match.survived && wentOn(match) }));
  }

  // advice.py
  function adviceFor(entry, shown) {
    const suited = rules().advice.filter((step) => step.errors.includes(entry.sharpened_by || entry.id) && shown.hold(step.when));
    return suited.filter((step) => [...(step.likely + step.cause + step.text).matchAll(new RegExp(rules().slot, "g"))].every((slot) => shown.word(slot[1])));
  }

  function fitted(entry, shown) {
    const filled = (text) => text.replace(new RegExp(rules().slot, "g"), (_, slot) => shown.word(slot));
    const advice = adviceFor(entry, shown);
    const own = advice.some((step) => step.instead) ? [] : [entry.fix];
    let [first, later] = [false, true].map((isLater) => advice.filter((step) => step.text && step.later === isLater));
    first = first.slice(0, rules().mostSteps - own.length - Boolean(later.length));
    later = later.slice(0, rules().mostSteps - own.length - first.length);
    let fix = [...first.map((step) => filled(step.text)), ...own, ...later.map((step) => filled(step.text))].join("\n");
    if (/\bGFX\b/.test(fix)) fix = shown.target ? fix.replace(/\bGFX\b/g, shown.target) : `${fix}\n${rules().targetUnknown}`;
    const more = [...new Set([...first, ...later].map((step) => step.source))].filter((source) => source && source !== entry.source);
    const likely = advice.find((step) => step.likely)?.likely;
    const lead = likely ? `${entry.meaning.split(new RegExp(rules().sentenceEnd))[0]} ${filled(likely)}` : entry.meaning;
    const causes = advice.filter((step) => step.cause).map((step) => filled(step.cause));
    const meaning = [lead, ...causes].join(" ").replace(/\bGFX\b/g, shown.target ?? "this GPU");
    return { symptoms: [], ...entry, meaning, fix, more, cases: [...entry.cases, ...advice.map((step) => step.case).filter(Boolean)] };
  }

  function questionFor(entry, shown) {
    const usual = JSON.stringify(adviceFor(entry, shown));
    let [best, most] = [null, 0];
    for (const [about, text] of Object.entries(rules().questions)) {
      const answers = rules().answers[about];
      if (about === "gpu" ? shown.target : shown.knows(about)) continue;
      const needsTarget = about === "gpu" && fitted(entry, shown).fix.includes(rules().targetUnknown);
      const advice = answers.map((answer) => [answer, JSON.stringify(adviceFor(entry, shown.supposing(answer)))]);
      const changed = advice.filter(([, steps]) => needsTarget || steps !== usual);
      const count = new Set(changed.map(([, steps]) => steps)).size;
      if (count > most) [best, most] = [{ about, text, choices: changed.map(([answer]) => answer) }, count];
    }
    return best;
  }

  return (raw, context) => {
    const text = new Paste(raw);
    const shown = new Circumstances(text, context);
    const matches = explain(text, shown);
    const question = matches.length && !matches[0].harmless ? questionFor(matches[0], shown) : null;
    return { matches: matches.map((match) => fitted(match, shown)), question, target: shown.target };
  };
})();
