// What `casebook doctor` makes of a text, step for step as in casebook/doctor/. Every rule comes from errors-data.js.
// tests/site/test_lookup.py holds the two to the same answers.
window.casebookDiagnose = (() => {
  const rules = () => window.casebookRules;
  const search = (pattern, text) => new RegExp(pattern).exec(text);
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

  // circumstances.py
  class Circumstances {
    constructor(text) {
      this.text = text;
      this.answers = {};
      const numbers = [...text.lower.matchAll(new RegExp(rules().loneTarget, "g"))].map((match) => match[1]);
      this.targets = [...new Set(numbers.filter(Boolean))].map((number) => `gfx${number}`);
      const cards = this.targets.filter((target) => !rules().integrated.includes(target));
      const candidates = cards.length ? cards : this.targets;
      this.target = candidates.length === 1 ? candidates[0] : null;
    }

    hold(conditions) {
      return conditions.every((condition) => condition.split("|").some((name) => this.holds(name.replace("!", "")) !== name.startsWith("!")));
    }

    holds(name) {
      const { patterns, targets, when } = rules().circumstances[name];
      const seen = () => targets.some((target) => this.targets.includes(target)) || Boolean(this.sighting(name));
      return (this.answers[name] ??= (!(patterns.length + targets.length) || seen()) && this.hold(when));
    }

    sighting(name) {
      return rules().circumstances[name].patterns.map((pattern) => search(pattern, this.text.lower)).find(Boolean);
    }
  }

  // error_lines.py
  function failingLine(text, isKnown, acceptEcho) {
    const lines = text.plain.split("\n").reverse();
    for (const echoesToo of new Set([false, acceptEcho])) {
      for (const kind of rules().errorKinds.map((pattern) => new RegExp(pattern))) {
        for (const line of lines) {
          const lower = line.toLowerCase();
          const found = kind.exec(lower);
          if (!found || search(rules().quiet, lower.slice(Math.max(found.index - 200, 0), found.index + found[0].length))) continue;
          const quoted = lineAt(line, found.index);
          if (search(rules().chatter, quoted.toLowerCase()) || isKnown(quoted)) continue;
          if (echoesToo || !search(rules().echo, quoted.toLowerCase())) return quoted;
        }
      }
    }
  }

  // matcher.py. A match is its entry, with the `line` that showed it.
  const stops = (entry) => !entry.harmless && !entry.survived;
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

  function fitted(entry, shown, line) {
    const advice = rules().advice.filter((step) => step.errors.includes(entry.id) && shown.hold(step.when));
    const texts = (later) => advice.filter((step) => step.later === later).map((step) => step.text);
    const steps = [...texts(false), advice.some((step) => step.instead) ? "" : entry.fix, ...texts(true)];
    let fix = steps.filter(Boolean).join("\n");
    if (/\bGFX\b/.test(fix)) fix = shown.target ? fix.replace(/\bGFX\b/g, shown.target) : `${fix}\n${rules().targetUnknown}`;
    const more = [...new Set(advice.map((step) => step.source))].filter((source) => source && source !== entry.source);
    return { ...entry, fix, more, line, cases: [...entry.cases, ...advice.map((step) => step.case).filter(Boolean)] };
  }

  function lineThatShows(entry, text, shown) {
    const string = entry.strings.find(text.says);
    if (string && entry.also.every(text.says)) return lineAt(text.plain, text.placeOf(string));
    const names = entry.shown_by.find((names) => shown.hold(names) && shown.sighting(names[0]));
    const seen = names && shown.sighting(names[0]);
    return seen && lineAt(text.plain, seen.index + seen[0].length - 1);
  }

  function matchesIn(text, shown) {
    const found = new Map();
    for (const entry of window.casebookErrors) {
      const line = lineThatShows(entry, text, shown);
      if (line === undefined || entry.unless.some((name) => shown.hold([name]))) continue;
      const id = (!entry.harmless && entry.refines.find((general) => found.has(general))) || entry.id;
      const sharper = window.casebookErrors.filter((other) => other.refines.includes(entry.id)).flatMap((other) => other.cases);
      const match = fitted(entry, shown, line);
      found.set(id, { ...match, id, anchor: entry.id, cases: match.cases.filter((name) => !sharper.includes(name)) });
    }
    const causes = [...found.values()].filter((match) => !match.explained_by.some((id) => found.has(id)));
    const explained = causes.some((match) => stops(match) && !match.last_resort);
    return causes.filter((match) => !(explained && match.last_resort));
  }

  function typed(text, shown) {
    const phrase = text.plain.trim();
    const [shortest, longest] = rules().phraseLengths;
    if (phrase.includes("\n") || phrase.length < shortest || phrase.length > longest) return [];
    const words = wordsOf(phrase.replace(/(?<=\.so)[.\d]+/g, ""));
    const found = window.casebookErrors.flatMap((entry) => {
      const [string] = entry.strings.filter((one) => wordsOf(one).includes(words)).sort((a, b) => a.length - b.length);
      return string ? [fitted(entry, shown, string)] : [];
    });
    if (found.length > rules().mostForAPhrase) return [];
    const telling = found.filter((match) => !match.harmless && !match.last_resort);
    return (telling.length ? telling : found).sort((a, b) => a.line.length - b.line.length);
  }

  return (raw) => {
    const text = new Paste(raw);
    const shown = new Circumstances(text);
    let matches = matchesIn(text, shown);
    if (!matches.length) matches = typed(text, shown);
    if (!matches.some(stops)) {
      const isMatched = (id) => matches.some((match) => match.id === id);
      const known = window.casebookErrors.filter((entry) => [entry.id, ...entry.explained_by].some(isMatched)).flatMap((entry) => entry.strings);
      const acceptEcho = matches.every((match) => match.harmless);
      const isExcused = (line) => new Circumstances(new Paste(line)).hold(["routine-line"]) || belongsTo(line, known);
      const line = failingLine(text, isExcused, acceptEcho) || (acceptEcho && lineWithASign(text, isExcused));
      if (line) matches.push(fitted(rules().unknown, shown, line));
    }
    return matches.sort((a, b) => a.harmless - b.harmless || a.survived - b.survived);
  };
})();
