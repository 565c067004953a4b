"""The published book in a real browser, as each of its three readers meets it."""

import functools
import http.server
import re
import shutil
import threading
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from bs4 import BeautifulSoup
from playwright.sync_api import expect, sync_playwright

from casebook.cases import all_cases
from casebook.cases.error_index import entries
from casebook.project import ROOT

DESKTOP, PHONE = {"width": 1300, "height": 900}, {"width": 375, "height": 720}


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def site(casebook, tmp_path_factory):
    out = tmp_path_factory.mktemp("site")
    done = casebook("build", "--results", ROOT / "results", "--out", out)
    assert done.returncode == 0, done.stderr
    return out


@pytest.fixture(scope="module")
def address(site):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=site))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}/"
    server.shutdown()


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(params=[(DESKTOP, "light"), (PHONE, "dark")], ids=["desktop-light", "phone-dark"])
def page(request, browser, address):
    page, faults = browser.new_page(viewport=request.param[0], color_scheme=request.param[1], base_url=address), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: line.type == "error" and faults.append(f"{line.text} {line.location}"))
    page.on("request", lambda sent: sent.url.startswith((address, "data:")) or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


def test_a_pasted_error_has_its_fix_after_one_click(page):
    page.goto("notebooks/blas-layout.html")
    if page.viewport_size == PHONE:
        page.locator(".bd-header-article .search-button__button").click()
    else:
        page.locator(".search-button-field:visible").click()
    page.keyboard.insert_text('File "/x/run.py", line 70, in <module> RuntimeError: HIP error: invalid device function')
    page.keyboard.press("Enter")
    expect(page.locator(".matches .answer")).to_contain_text("get_arch_list")
    expect(page.locator(".matches .answer")).to_be_in_viewport()
    expect(page.locator("select.asked")).to_have_attribute("name", "program")
    page.select_option("[name=program]", "llama-cpp")
    page.select_option("[name=card]", "gfx1101")
    expect(page.locator(".matches .answer")).to_contain_text("-DGPU_TARGETS=gfx1101")


def test_a_log_pasted_into_search_keeps_its_lines(page):
    page.goto("search.html")
    page.locator("input[name=q]:visible").click()
    page.keyboard.insert_text("amdgpu.ids: No such file or directory\nSegmentation fault (core dumped)")
    page.keyboard.press("Enter")
    expect(page.locator(".matches .answer").first).to_have_attribute("data-id", "native-crash")


def test_a_few_words_find_their_case_entry_or_card(browser, address):
    page = browser.new_page(base_url=address)
    page.goto("book/index.html")
    firsts = {
        "loss turns NaN": ".symptoms a[href*=layer-norm-gradients]",
        "first image slow": ".symptoms li:first-child a[href*=first-convolution]",
        "model takes forever to load": ".symptoms li:first-child a[href*=mmap-weights]",
        "segfault": ".entries li:first-child a[href$=native-crash]",
        "OOM": ".entries li:first-child a[href$=out-of-memory]",
        "GPU freezes": ".entries li:first-child a[href$=gpu-hang]",
        "MI300X": "a[href$='cards/gfx942.html']",
        "7900 XTX": "a[href$='cards/gfx1100.html']",
        "Which release should I install for my card?": "a[href$='book/cards.html']",
    }
    for words, link in firsts.items():
        page.fill("#pasted-error", words)
        expect(page.locator(f".matches {link}"), words).to_be_visible()
    page.close()


def test_the_front_page_knows_every_message_and_no_other(page):
    page.goto("book/index.html")
    for entry in (it for it in entries(all_cases()) if not it.line_shows):  # those have no fixed words
        page.fill("#pasted-error", "> 12:00:01 " + " and\n".join([entry.strings[0], *entry.also]) + " (more)")
        expect(page.locator(f".matches a[href$='#error-{entry.id}']")).to_be_visible()
    page.fill("#pasted-error", "<img src=x onerror=alert(1)> the printer is on fire")
    expect(page.locator(".matches")).to_contain_text("No message that the index knows")


def test_an_unknown_error_comes_before_noise_and_never_enters_the_address(page):
    paste = "amdgpu.ids: No such file or directory\nError: private words"
    page.goto("book/index.html")
    page.fill("#pasted-error", paste)
    expect(page.locator(".matches .quoted")).to_have_text(paste.splitlines()[::-1])
    expect(page.locator(".matches .answer").first).to_have_class("answer problem")
    page.fill("#pasted-error", "private words")
    page.get_by_role("button", name="Search the book").click()
    page.wait_for_url("**/search.html")
    expect(page.locator("#search-results")).to_contain_text("Search")


def test_a_symptom_finds_every_case_that_has_it(page):
    page.goto("search.html?q=NaN+loss")
    expect(page.locator(".symptoms")).to_contain_text("LayerNorm")
    expect(page.locator(".symptoms")).to_contain_text("RX 580")
    expect(page.locator(".symptoms")).not_to_contain_text("LSTM")  # which is wrong "with no NaN"


def test_picking_a_gpu_and_a_release_says_what_affects_them(page):
    page.goto("book/index.html")
    page.select_option("[name=gpu]", "gfx1201")
    page.select_option("[name=rocm]", "7.2.1")
    expect(page.locator("#stack-answer .affected")).to_contain_text("A full-HD image comes back corrupt")
    expect(page.locator("#stack-answer .fixed")).to_contain_text("fp16 average")
    windows = page.locator("#stack-answer .depends > li", has_text="nonsense on Windows")
    expect(windows).to_contain_text(re.compile("Only on Windows.*Workaround:.*Fix:"))
    page.select_option("[name=gpu]", "gfx942")
    expect(page.locator("#stack-answer .untested")).to_contain_text("A full-HD image comes back corrupt")


def test_the_picker_starts_at_the_release_that_the_guide_installs(page):
    installed = re.search(r"\+rocm(\d+\.\d+\.\d+)", (ROOT / "book/guide/pytorch.md").read_text())[1]
    page.goto("book/index.html")
    expect(page.locator("[name=rocm]")).to_have_value(installed)
    page.select_option("[name=gpu]", "gfx1201")
    expect(page.locator("#stack-answer .fixed")).to_contain_text("An LSTM goes wrong")


def test_an_open_fault_comes_first_and_the_choice_outlasts_back(page):
    page.goto("book/index.html")
    page.select_option("[name=gpu]", label="RX 9070 (gfx1201)")
    page.select_option("[name=rocm]", "6.4.0")
    expect(page.locator("#stack-answer > ul.open")).to_contain_text("A full-HD image comes back corrupt")
    page.get_by_role("link", name="Which release should I install for this card?").click()
    expect(page.locator("ul.faults > li", has_text="A full-HD image")).to_contain_text("affects 7.1.0 to 7.2.4")
    page.go_back()
    assert page.url.endswith("?gpu=gfx1201&rocm=6.4.0#what-affects-my-gpu")
    expect(page.locator("[name=gpu] option:checked")).to_have_text("RX 9070 (gfx1201)")
    expect(page.locator("#stack-answer > ul.open")).to_be_visible()


def test_a_chapter_leads_from_the_picture_to_the_cause_and_offers_its_files(page):
    page.goto("book/index.html")
    page.locator(".case-list").get_by_text("A full-HD image comes back corrupt").click()
    expect(page.locator(".answer")).to_contain_text("Workaround")
    expect(page.locator(".provenance")).to_contain_text("AMD's kernels, emulated (gfx1201")
    expect(page.locator("article figure").first).to_contain_text("are wrong")
    picture = page.locator("figure:has(.evidence.emulated) img").first
    assert picture.bounding_box()["y"] < page.locator("#why-it-happens").bounding_box()["y"]
    for name, start in [("mlp-large-batch.ipynb", "{"), ("reproduce_mlp_large_batch.py", "# A reproducer")]:
        with page.expect_download() as download:
            page.locator(".answer").get_by_text(name).click()
        assert download.value.path().read_text().startswith(start)


def test_a_chapter_shows_the_run_in_which_amds_kernels_failed(site):
    for name in ("conv2d-windows", "gfx803-nan", "blas-layout"):
        assert "No GPU was used" in (site / f"notebooks/{name}.html").read_text()


def test_the_contents_can_be_reached(page):
    page.goto("book/index.html")
    if page.viewport_size == PHONE:
        page.locator(".primary-toggle:visible").click()
    page.locator(".bd-links").get_by_text("Results", exact=True).click(timeout=5000)
    expect(page.locator("article h1")).to_contain_text("Results")


def test_the_results_can_be_filtered_and_a_cell_leads_to_its_evidence(page):
    page.goto("book/results.html")
    page.select_option("[name=arch]", "gfx803")
    shown = page.locator("table.marks td:visible, table.grid tbody tr:visible")
    assert set(shown.evaluate_all("all => all.map(one => one.dataset.arch)")) == {"gfx803"}
    page.locator("#controls a.verdict").first.click()
    expect(page.locator("#mlp-large-batch")).to_contain_text("Right at all")


def test_the_headings_of_the_results_stay_as_the_page_scrolls(browser, address):
    page = browser.new_page(viewport=DESKTOP, base_url=address)
    page.goto("book/results.html")
    table = page.locator("table.marks").first
    table.evaluate("it => scrollBy({top: it.getBoundingClientRect().top - 80, behavior: 'instant'})")
    page.mouse.move(DESKTOP["width"] / 2, 300)
    page.mouse.wheel(0, 400)  # it moves the page, or the table's own box if that is too wide for the page
    expect(table.locator("tbody tr").first).not_to_be_in_viewport(ratio=1)
    assert 0 <= table.locator("thead th").last.bounding_box()["y"] < 100
    page.close()


def test_a_cards_page_says_what_each_fault_rests_on(site):
    faults = BeautifulSoup((site / "cards/gfx1151.html").read_text(), "html.parser").select(".faults li")
    [race] = [fault for fault in faults if "cholesky-race" in fault.a["href"]]
    assert "Evidence: Emulated." in race.text


def test_a_cards_page_links_the_passes_that_results_shows(site):
    results, card = (
        BeautifulSoup((site / f"{name}.html").read_text(), "html.parser") for name in ("book/results", "cards/gfx1201")
    )
    for case in ("gfx803-nan", "fp16-conv-sum"):
        [mark] = results.select(f".emulated td[data-arch=gfx1201] a.clean[href$='#{case}']")
        assert card.select(f"#not-known ~ ul a[href='{mark['href']}']")


def test_no_heading_of_a_runs_outputs_stands_empty(site):
    paths = list(site.glob("stacks/*--bmm-large-batch.html"))
    pages = [BeautifulSoup(path.read_text(), "html.parser") for path in paths]
    assert pages and [it.text for page in pages for it in page.select("article h2:last-child")] == []


def test_a_filter_by_release_keeps_the_marks_that_a_package_decides(page):
    page.goto("book/results.html")
    page.select_option("[name=rocm]", "7.1.1")
    marks = page.locator("table.emulated td a:visible")
    assert set(marks.evaluate_all("all => all.map(one => one.dataset.rocm ?? 'any')")) == {"7.1.1", "any"}


def test_a_search_over_releases_is_in_the_results_and_beside_its_script(site):
    results, chapter = (
        BeautifulSoup((site / f"{name}.html").read_text(), "html.parser")
        for name in ("book/results", "notebooks/triton-past-2-gib")
    )
    marks = results.select(".emulated tr:has(a[href$='triton-past-2-gib.html']) td[data-arch=gfx1100] a")
    assert [mark["class"][1] for mark in marks] == ["clean", "reproduced"]
    assert "3.4.0 to 3.5.1" in marks[1].text and "3.4.0 to 3.5.1" in chapter.select_one(".confirmation").text


def test_a_chapter_suggests_the_target_on_which_its_run_failed(site):
    assert "--emulate gfx1102<" in (site / "notebooks/llama-invalid-device-function.html").read_text()


def test_on_a_phone_no_result_is_off_the_screen_and_each_workaround_is_on_the_first(browser, address):
    page = browser.new_page(viewport={"width": 390, "height": 720}, base_url=address)
    page.goto("book/results.html")
    assert page.locator("table.marks a").evaluate_all("all => all.every(a => a.getBoundingClientRect().right < 390)")
    for case in (case for case in all_cases() if case.kind == "fault"):
        page.goto(f"notebooks/{case.name}.html", wait_until="domcontentloaded")
        box = page.locator(".answer dt:text-is('Workaround') + dd").bounding_box()
        assert box["y"] + box["height"] <= 720 and box["x"] + box["width"] <= 390, case.name
    page.close()


def test_real_evidence_leads_each_group_of_the_gallery_and_the_menu(site):
    front = BeautifulSoup((site / "book/index.html").read_text(), "html.parser")
    gallery = [link["href"] for link in front.select(".case-list > li > a")]
    assert [link["href"] for link in front.select(".bd-links a") if link["href"] in gallery] == gallery
    assert gallery[0].endswith("mlp-large-batch.html")
    assert not [card for card in front.select(".case-list > li")[:4] if card.select(".evidence.model")]


@pytest.mark.slow
def test_pages_are_accessible_and_fit_the_screen(page, site):
    stack_page = next(path for path in sorted(site.glob("stacks/*.html")) if "--" not in path.name)
    paths = [
        "book/index.html",
        "book/results.html",
        "book/errors.html",
        "cards/gfx1201.html",
        "book/guide/linux.html",
        "book/manual/hunt.html",
    ]
    paths += ["notebooks/mlp-large-batch.html", "notebooks/fp16-average-pool.html", f"stacks/{stack_page.name}"]
    problems = []
    for path in [*paths, "search.html?q=hipErrorNoBinaryForGpu"]:
        page.goto(path, wait_until="networkidle")
        serious = [
            v
            for v in Axe().run(page, options={"preload": False}).response["violations"]
            if v["impact"] in ("serious", "critical")
        ]
        problems += [(path, found["id"], found["nodes"][0]["html"][:150]) for found in serious]
        if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
            problems.append((path, "scrolls sideways"))
    assert problems == []


class Tags(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.found = []
        self.feed(path.read_text())
        self.ids = {attributes.get("id") for _, attributes in self.found}

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_every_link_leads_somewhere_and_every_page_is_light_and_self_contained(site):
    pages = {path: Tags(path) for path in site.rglob("*.html") if "_static" not in path.parts}
    problems = []
    for path, tags in pages.items():
        weight = path.stat().st_size
        for tag, attributes in tags.found:
            link = urlsplit(attributes.get("href") or attributes.get("src") or "")
            if link.scheme or link.netloc:
                problems += [(path.name, "loads", link.geturl())] * (tag != "a" and link.scheme != "data")
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not target.exists() or (link.fragment and unquote(link.fragment) not in pages[target].ids):
                problems.append((path.name, "broken", link.geturl()))
            elif tag == "img":
                weight += target.stat().st_size
                problems += [(path.name, "no alt text")] * (attributes.get("alt") in (None, "", "A figure"))
        problems += [(path.name, weight)] * (weight > 1_500_000)
    assert problems == []


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_chapter_shows_a_run_with_figures_and_its_downloads(site, case):
    html = (site / "notebooks" / f"{case.name}.html").read_text()
    assert "<figcaption>" in html
    assert f"downloads/{case.name}.ipynb" in html
    assert case.kind == "lesson" or re.search(r"downloads/[\w-]+/reproduce_\w+\.py", html)
