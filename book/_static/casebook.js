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

  // The build has escaped these fields, and left only their code spans as HTML.
  const field = (label, escaped) => make("p", {}, make("strong", {}, `${label} `), make("span", { innerHTML: escaped }));

  // As `casebook doctor` does, match on letters and digits, so that wrapping, quoting and colour codes do no harm.
  const squeeze = (text) => text.replace(/\x1b?\[[0-9;]*m/g, "").toLowerCase().replace(/[^a-z0-9]/g, "");

  function messagesIn(pasted) {
    const squeezed = squeeze(pasted);
    const says = (string) =>
      /^(0x[0-9a-f]+|-?\d+)$/i.test(string)
        ? new RegExp(`(?<!\\w)${string}\\b`, "i").test(pasted)
        : new RegExp(string.split("…").map(squeeze).join(".{0,12}")).test(squeezed);
    const whole = window.casebookErrors.filter((entry) => entry.strings.some(says) && entry.also.every(says));
    const causes = whole.filter((entry) => !whole.some((other) => entry.explained_by.includes(other.id)));
    if (causes.length || squeezed.length < 12) return causes;
    // People also type just a part of the message.
    const holdsIt = (string) => squeeze(string).includes(squeezed);
    return window.casebookErrors.filter((entry) => [...entry.strings, ...entry.also].some(holdsIt));
  }

  function errorCard(entry) {
    const links = [make("a", { href: siteLink(`book/errors.html#error-${entry.id}`) }, "Its entry in the error index")];
    for (const [name, title] of Object.entries(entry.cases)) {
      links.push(" · ", make("a", { href: siteLink(`notebooks/${name}.html`) }, title));
    }
    return make(
      "div",
      { className: "answer" },
      make("p", {}, make("code", {}, entry.strings[0]), entry.harmless ? " is harmless." : ""),
      field("It means:", entry.meaning),
      field("Fix:", entry.fix),
      make("p", {}, ...links),
    );
  }

  async function errorLookup(form) {
    await load("errors-data.js");
    const show = () => {
      const cards = messagesIn(form.q.value).map(errorCard);
      const search = make("a", { href: siteLink(`search.html?q=${encodeURIComponent(form.q.value.slice(0, 200))}`) }, "Search the book");
      const unknown = form.q.value.trim() ? [make("p", {}, "No message that the index knows is in this text. ", search, ".")] : [];
      form.querySelector(".matches").replaceChildren(...(cards.length ? cards : unknown));
    };
    form.addEventListener("input", show);
    show();
  }

  // Sphinx wants every word of a query on one page, which a pasted error never manages.
  async function answerSearches(results) {
    await load("errors-data.js");
    const query = new URLSearchParams(location.search).get("q") || "";
    const cards = messagesIn(query).map(errorCard);
    if (cards.length) results.before(make("div", { className: "matches" }, make("h2", {}, "A known message"), ...cards));
  }

  const STANDINGS = {
    affected: ["✗ Affects you", "Workaround:", "workaround"],
    depends: ["? Depends on your framework's version", "Affected:", "affected"],
    fixed: ["✓ Fixed", "Fixed in:", "fixed_in"],
    "not affected": ["✓ Not seen on your GPU"],
    "right when emulated": ["✓ Right on the emulator, but untested on a card"],
    untested: ["– Nobody has tested this pair", "Known to affect:", "affected"],
  };
  const BASES = {
    measured: "measured in a run",
    reported: "reported upstream",
    emulated: "emulated; no card has run this pair",
    inferred: "inferred from the case's known scope; no card has run this pair",
  };

  async function stackPicker(form) {
    await load("picker-data.js");
    const { gpus, releases, cases, answers, grid } = window.casebookPicker;
    for (const [arch, products] of Object.entries(gpus)) {
      const names = products.length ? products.map((product) => `${product} (${arch})`) : [arch];
      form.gpu.append(make("optgroup", { label: arch }, ...names.map((name) => new Option(name, arch))));
    }
    form.rocm.append(...releases.map((release) => new Option(release)));
    const show = () => {
      const letters = grid[form.gpu.value]?.[form.rocm.selectedIndex] || "";
      const found = [...letters].map((letter, index) => [cases[index], ...answers[letter.charCodeAt(0) - 97]]);
      const groups = Object.entries(STANDINGS).flatMap(([standing, [heading, label, key]]) => {
        const items = found.filter((entry) => entry[1] === standing).map(([one, , basis, emulated]) => {
          const item = make("li", {}, make("a", { href: siteLink(`notebooks/${one.name}.html`) }, one.title));
          if (!["untested", "depends"].includes(standing)) item.append(` (${BASES[basis]})`);
          if (emulated) item.append(make("br"), make("small", { className: "emulated" }, emulated));
          if (key) item.append(make("br"), make("small", {}, ...field(label, one[key]).childNodes));
          return item;
        });
        return items.length ? [make("h3", {}, `${heading} (${items.length})`), make("ul", { className: standing.replaceAll(" ", "-") }, ...items)] : [];
      });
      document.getElementById("stack-answer").replaceChildren(...groups);
    };
    form.addEventListener("change", show);
    form.hidden = false;
  }

  function resultFilters(form) {
    const FIRST_ROWS = 30;
    const tables = [...document.querySelectorAll("table.grid")];
    for (const key of ["arch", "rocm"]) {
      const values = new Set(tables.flatMap((table) => [...table.tBodies[0].rows].map((row) => row.dataset[key])));
      const sorted = [...values].filter(Boolean).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
      form[key].append(...(key === "rocm" ? sorted.reverse() : sorted).map((value) => new Option(value)));
    }
    function show(table, limit) {
      const rows = [...table.tBodies[0].rows];
      const wanted = rows.filter((row) => ["arch", "rocm"].every((key) => !form[key].value || form[key].value === row.dataset[key]));
      const shown = new Set(wanted.slice(0, limit));
      rows.forEach((row) => (row.hidden = !shown.has(row)));
      const note = table.closest(".scrolling").nextElementSibling;
      note.textContent = wanted.length || !rows.length ? "" : "Nothing here matches the filters.";
      if (wanted.length > limit) {
        note.append(`The newest ${limit} of ${wanted.length}. `, make("button", { onclick: () => show(table, Infinity) }, "Show all"));
      }
    }
    const showAll = () => tables.forEach((table) => show(table, FIRST_ROWS));
    form.addEventListener("change", showAll);
    showAll();
    form.hidden = false;
  }

  const features = { "error-lookup": errorLookup, "stack-picker": stackPicker, "result-filters": resultFilters, "search-results": answerSearches };
  for (const [id, start] of Object.entries(features)) {
    const node = document.getElementById(id);
    if (node) start(node);
  }
})();
