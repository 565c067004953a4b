// The error look-up, the GPU picker and the filters of the results. Text from runs and pastes is only ever set as text.
(() => {
  const staticFolder = new URL(".", document.currentScript.src);
  const siteLink = (path) => new URL(`../${path}`, staticFolder).href;

  function make(tag, properties = {}, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  }

  const load = (file) =>
    new Promise((onload) => document.head.append(make("script", { src: new URL(file, staticFolder), onload })));
  const loadStyles = () => document.head.append(make("link", { rel: "stylesheet", href: new URL("lookup.css", staticFolder) }));

  // Only for the book's own prose, whose `code spans` and addresses it marks up. A reader's text never comes here.
  const prose = (text) =>
    text.split(/`([^`]+)`|(https:\/\/[\w./-]*\w)/).map((piece, place) => {
      if (place % 3 === 0 || !piece) return piece || "";
      return place % 3 === 1 ? make("code", {}, piece) : make("a", { href: piece }, piece);
    });
  const field = (label, text) => make("p", {}, make("strong", {}, `${label} `), ...prose(text));
  const chapterLink = (name, title) => make("a", { href: siteLink(`notebooks/${name}.html`) }, title);

  function errorCard(match) {
    const isUnknown = match.id === window.casebookRules.unknown.id;
    const anchor = isUnknown ? "any-other-error" : `error-${match.sharpened_by || match.id}`;
    const links = [make("a", { href: siteLink(`book/errors.html#${anchor}`) }, "In the error index")];
    for (const name of match.cases.filter((name) => name in window.casebookCases)) {
      links.push(" · ", chapterLink(name, `Chapter: ${window.casebookCases[name].title}`));
    }
    [match.source, ...match.more].forEach((href, place) => links.push(" · ", make("a", { href }, `Source ${place + 1}`)));
    const steps = match.fix.split("\n").map((step) => make("li", {}, ...prose(step)));
    const card = make(
      "div",
      { className: `answer ${match.harmless ? "harmless" : "problem"}` },
      make("p", {}, make("code", { className: "quoted" }, match.line)),
      field(match.harmless ? "Harmless." : isUnknown ? "Not known." : "It means:", match.meaning),
      ...(match.survived ? [make("p", {}, "The program went on after it.")] : []),
      ...listOf("These follow from it:", "effects", match.symptoms.map((symptom) => make("li", {}, make("code", {}, symptom.line)))),
      make("p", {}, make("strong", {}, "What to do:")),
      make("ul", { className: "steps" }, ...steps),
      make("p", { className: "links" }, ...links),
    );
    card.dataset.id = match.id;
    return card;
  }

  // A few typed words may be a symptom or a card, which no message holds.
  const [MOST_WORDS, MOST_CASES, MOST_ENTRIES] = [12, 8, 4];
  const SYMPTOMS = ["oom", "crash", "slow", "hang", "nan", "wrong", "unseen"];

  function termsOf(text) {
    const { synonyms, filler } = window.casebookSearch;
    text = text.toLowerCase().replace(/[^a-z0-9]+/g, " ");
    const meant = Object.keys(synonyms).filter((key) => new RegExp(`\\b(?:${synonyms[key]})\\b`).test(text));
    const words = [...text.split(" "), ...meant].filter((word) => word && !filler.includes(word));
    return new Set(words.map((word) => word.replace(/(?<=\w{3})(?:ing|ed|(?<=ch|sh)es|(?<!s)s)$/, "")));
  }

  // The items that have the symptom, or most of the terms if none is named. A rare term counts for more, as does one in the title.
  // Of equals, the shorter title is the more general.
  function bestFor(terms, items, textsOf, most) {
    for (const item of items) item.terms ??= [textsOf(item)[0], textsOf(item).join(" ")].map(termsOf);
    const weight = (term) => Math.log(1 + items.length / items.filter((item) => item.terms[1].has(term)).length);
    const symptoms = terms.filter((term) => SYMPTOMS.includes(term));
    return items
      .map((item) => ({ item, shared: terms.filter((term) => item.terms[1].has(term)) }))
      .filter(({ shared }) => (symptoms.length ? symptoms.some((term) => shared.includes(term)) : shared.length * 2 > terms.length))
      .map(({ item, shared }) => ({ item, score: shared.reduce((sum, term) => sum + weight(term) * (item.terms[0].has(term) ? 1.5 : 1), 0) }))
      .sort((a, b) => b.score - a.score || a.item.terms[0].size - b.item.terms[0].size)
      .filter(({ score }, place, all) => place < most && score >= 0.4 * all[0].score)
      .map(({ item }) => item);
  }

  const listOf = (title, className, items) => (items.length ? [make("p", {}, make("strong", {}, title)), make("ul", { className }, ...items)] : []);
  const cardLink = (arch, text) => make("a", { href: siteLink(`cards/${arch}.html`) }, text);

  // People leave out a card's series, as in "9070xt", or use its code name.
  function cardNamedIn(query) {
    const { cards } = window.casebookSearch;
    const number = query.toLowerCase().match(/\b\d{3,4}[sm]?(?=\b|xt|gre)/)?.[0];
    const { modelTargets } = window.casebookRules;
    return modelTargets[`rx${number}`] ?? modelTargets[`radeon${number}`] ?? Object.keys(cards).find((arch) => cards[arch].some((name) => query.toLowerCase().includes(name.toLowerCase())));
  }

  function answersToWords(query, matches, target) {
    if (query.trim().split(/\s+/).length > MOST_WORDS) return [];
    const terms = [...termsOf(query)];
    target ??= cardNamedIn(query);
    const products = window.casebookSearch.cards[target];
    const cards = products ? [make("li", {}, cardLink(target, `${products.join(", ")} (${target})`), ": its faults, and which release to install")] : [];
    if (!products && /\b(?:which|what|best)\b.*\b(?:release|version)\b/i.test(query)) {
      cards.push(make("li", {}, make("a", { href: siteLink("book/cards.html") }, "Which release for my card?")));
    }
    const cases = Object.entries(window.casebookCases).map(([name, one]) => Object.assign(one, { name }));
    const caseItem = (one) => make("li", {}, chapterLink(one.name, one.title), make("br"), ...prose(one.symptom));
    // A wrong result has no message.
    const entries = matches.length || terms.includes("wrong") ? [] : window.casebookErrors.filter((entry) => !entry.harmless);
    const entryItem = (entry) => make("li", {}, make("a", { href: siteLink(`book/errors.html#error-${entry.id}`) }, entry.strings[0]), make("br"), ...prose(entry.meaning));
    return [
      ...listOf("Your card", "cards-found", cards),
      ...listOf("Cases with this symptom", "symptoms", bestFor(terms, cases, (one) => [one.title, one.words], MOST_CASES).map(caseItem)),
      ...listOf("In the error index", "entries", bestFor(terms, entries, (it) => [`${it.id} ${it.strings[0]}`, ...it.strings, it.meaning], MOST_ENTRIES).map(entryItem)),
    ];
  }

  function addCards(select, cards) {
    for (const [arch, products] of Object.entries(cards)) {
      const names = products.length ? products.map((product) => `${product} (${arch})`) : [arch];
      select.append(make("optgroup", { label: arch }, ...names.map((name) => new Option(name, arch))));
    }
  }

  // Shows the answers to a text in a form, which gets `doctor`'s flags as choices.
  async function answerIn(form, textOf) {
    loadStyles();
    await Promise.all([load("errors-data.js"), load("diagnose.js")]);
    const choice = (label, name) => make("label", {}, `${label} `, make("select", { name }, new Option("as the log shows", "")));
    const before = make("label", { className: "tick" }, make("input", { type: "checkbox", name: "before" }), " It worked before");
    const controls = make("div", { className: "controls" }, choice("Program", "program"), choice("GPU", "card"), choice("System", "system"), before);
    form.querySelector(".matches").before(controls);
    const { answers, circumstances } = window.casebookRules;
    const boxes = { program: form.program, gpu: form.card, system: form.system };
    for (const kind of ["program", "system"]) boxes[kind].append(...answers[kind].map((name) => new Option(circumstances[name].label, name)));
    addCards(form.card, window.casebookSearch.cards);
    function show() {
      const query = textOf();
      const names = [form.program.value, form.system.value, form.before.checked && "worked-before"].filter(Boolean);
      const { matches, question, target } = window.casebookDiagnose(query, { names, target: form.card.value || null });
      const nodes = [...matches.map(errorCard), ...answersToWords(query, matches, target)];
      if (question) nodes.unshift(make("p", { className: "question" }, make("strong", {}, question.text), " Choose it above. The answer can change the fix."));
      for (const [about, box] of Object.entries(boxes)) box.classList.toggle("asked", about === question?.about);
      controls.hidden = !matches.length && !names.length && !form.card.value;
      if (query.trim() && !nodes.length && form.q) {
        const doctor = make("a", { href: siteLink("book/manual/doctor.html") }, "casebook doctor");
        const search = make("button", { type: "submit" }, "Search the book");
        nodes.push(make("p", {}, "No message that the index knows is in this text, and no line reads like an error. ", doctor, " can examine the machine itself. ", query.length <= LONGEST_SEARCH ? search : ""));
      }
      form.querySelector(".matches").replaceChildren(...nodes);
      return matches;
    }
    form.addEventListener("input", show);
    return show();
  }

  // A query may be a whole log, so it goes to the search page through the tab's storage and never in the address.
  const QUERY_KEY = "casebook-query";
  const LONGEST_SEARCH = 200;

  function searchFor(query) {
    sessionStorage.setItem(QUERY_KEY, query.slice(-1_000_000));
    location.assign(siteLink("search.html"));
  }

  // The theme's search box has one line, and a log is read by its lines, so what was pasted is kept beside it.
  let pasted = "";
  const unspaced = (text) => text.replace(/\s+/g, "");
  const keep = (event, text) => event.target.matches?.("input[name=q]") && /\n/.test(text ?? "") && (pasted = text);
  document.addEventListener("paste", (event) => keep(event, event.clipboardData.getData("text")));
  document.addEventListener("beforeinput", (event) => keep(event, event.data));

  document.addEventListener("submit", (event) => {
    const box = event.target.elements.q;
    if (!box || !new URL(event.target.action).pathname.endsWith("/search.html")) return;
    event.preventDefault();
    searchFor(unspaced(pasted) === unspaced(box.value) ? pasted : box.value);
  });

  const errorLookup = (form) => answerIn(form, () => form.q.value);

  // Sphinx wants every word of a query on one page, which a pasted error never manages.
  async function answerSearches(results) {
    const inAddress = new URLSearchParams(location.search).get("q");
    const query = inAddress ?? sessionStorage.getItem(QUERY_KEY) ?? history.state?.query ?? "";
    sessionStorage.removeItem(QUERY_KEY);
    history.replaceState({ query }, ""); // so that Back returns to these answers
    if (!query.trim()) return;
    const form = make("form", {}, make("div", { className: "matches", ariaLive: "polite" }));
    results.before(form);
    const matches = await answerIn(form, () => query);
    if (inAddress !== null) return; // Sphinx searches for that one by itself
    pasted = query;
    document.querySelectorAll("input[name=q]").forEach((box) => (box.value = query.replace(/\s+/g, " ")));
    if (!matches.length || query.trim().split(/\s+/).length <= 3) Search.performSearch(query.slice(0, LONGEST_SEARCH));
  }

  const OPEN = { conditions: "Conditions:", affected: "Known to affect:", workaround: "Workaround:", fixed_in: "Fix:" };
  const FIELDS = { fixed: { fixed_in: "Fix:" }, "not affected": {} };
  const FOLDED = ["right when emulated", "untested"];
  const BASES = {
    measured: "measured in a run",
    reported: "reported upstream",
    emulated: "emulated; no card has run this pair",
    inferred: "inferred from other cards or releases; no card has run this pair",
  };

  function pickedCase([one, standing, basis, emulated]) {
    const item = make("li", {}, chapterLink(one.name, one.title));
    if (!["untested", "depends", "open"].includes(standing)) item.append(` (${BASES[basis]})`);
    if (emulated) item.append(make("p", {}, make("small", {}, emulated)));
    const fields = Object.entries(FIELDS[standing] ?? OPEN).filter(([key]) => one[key]);
    item.append(...fields.map(([key, label]) => field(label, one[key])));
    return item;
  }

  async function stackPicker(form) {
    loadStyles();
    await load("picker-data.js");
    const { gpus, releases, current, headings, cases, answers, grid } = window.casebookPicker;
    addCards(form.gpu, gpus);
    form.rocm.append(...releases.map((release) => new Option(release, release, false, release === current)));
    const asked = new URLSearchParams(location.search);
    if (Object.hasOwn(gpus, asked.get("gpu"))) form.gpu.value = asked.get("gpu");
    if (history.state?.product) form.gpu.selectedIndex = history.state.product;
    if (releases.includes(asked.get("rocm"))) form.rocm.value = asked.get("rocm");
    const show = () => {
      const letters = grid[form.gpu.value]?.[form.rocm.selectedIndex] || "";
      const found = [...letters].map((letter, index) => [cases[index], ...answers[letter.charCodeAt(0) - 97]]);
      const groups = Object.entries(headings).flatMap(([standing, heading]) => {
        const items = found.filter((entry) => entry[1] === standing).map(pickedCase);
        const list = make("ul", { className: standing.replaceAll(" ", "-") }, ...items);
        const body = FOLDED.includes(standing) ? make("details", {}, make("summary", {}, "Show them"), list) : list;
        return items.length ? [make("h3", {}, `${heading} (${items.length})`), body] : [];
      });
      if (gpus[form.gpu.value]?.length) groups.unshift(make("p", {}, cardLink(form.gpu.value, "Which release should I install for this card?")));
      document.getElementById("stack-answer").replaceChildren(...groups);
    };
    form.addEventListener("change", () => {
      // In the address, the choice can be shared, and outlasts Back.
      history.replaceState({ product: form.gpu.selectedIndex }, "", `?${new URLSearchParams(new FormData(form))}#what-affects-my-gpu`);
      show();
    });
    show();
    form.hidden = false;
  }

  function resultFilters(form) {
    const FIRST_ROWS = 30;
    const releases = new Set([...document.querySelectorAll("table [data-rocm]")].map((node) => node.dataset.rocm));
    const sorted = [...releases].filter(Boolean).sort((a, b) => b.localeCompare(a, "en", { numeric: true }));
    form.rocm.append(...sorted.map((release) => new Option(release)));
    const fits = (node) => ["arch", "rocm"].every((key) => !form[key].value || (node.dataset[key] ?? form[key].value) === form[key].value);
    function show(table, limit) {
      table.querySelectorAll("th, td, a").forEach((node) => (node.hidden = !fits(node)));
      const rows = [...table.tBodies[0].rows];
      const wanted = rows.filter((row) => fits(row) && row.querySelector("td:not([hidden]) a:not([hidden])"));
      const shown = new Set(wanted.slice(0, limit));
      rows.forEach((row) => (row.hidden = !shown.has(row)));
      const note = table.closest(".scrolling").nextElementSibling;
      note.textContent = wanted.length || !rows.length ? "" : "Nothing here matches the filters.";
      if (wanted.length > limit) {
        note.append(`The newest ${limit} of ${wanted.length}. `, make("button", { onclick: () => show(table, Infinity) }, "Show all"));
      }
    }
    const showAll = () => document.querySelectorAll("table.marks, table.grid").forEach((table) => show(table, table.matches(".grid") ? FIRST_ROWS : Infinity));
    form.addEventListener("change", showAll);
    showAll();
    form.hidden = false;
  }

  // A word of code, such as a flag, stays in one piece if it is short enough for any column.
  document.querySelectorAll("code span.pre, code:not(:has(*))").forEach((word) => word.classList.toggle("short", word.textContent.length <= 30));

  // Whatever is wider than the screen says so.
  const overflow = new ResizeObserver((boxes) => boxes.forEach(({ target }) => target.classList.toggle("overflows", target.scrollWidth > target.clientWidth + 4)));
  document.querySelectorAll(".scrolling, .pst-scrollable-table-container").forEach((box) => overflow.observe(box, { box: "border-box" }));

  const features = { "error-lookup": errorLookup, "stack-picker": stackPicker, "result-filters": resultFilters, "search-results": answerSearches };
  for (const [id, start] of Object.entries(features)) {
    const node = document.getElementById(id);
    if (node) start(node);
  }
})();
