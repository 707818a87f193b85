import json
import math
import os
import random
import shutil
from collections import Counter

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support.caches import cache_of
from support.rows import numbered, varied
from support.seeing import HOSTILE_TEXTS, command, hostile_recipe, recipe, text_cache

import tokenmill
from tokenmill.cache.cache import open_dataset
from tokenmill.report import measures
from tokenmill.report.target import InspectedRun

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
ALL_IMAGES_DRAWN = "[...document.images].every(image => image.complete && image.naturalWidth > 0)"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    path, out = hostile_recipe(folder), folder / "new" / "page.html"
    assert command("report", path, "--out", out, "--show-text") == f"{out}\n"
    return path, out


def visit(browser, file, **options):
    """The page, and all that it asked for or complained of. Requests are stopped, not sent."""
    page, events = browser.new_page(**options), []
    page.route(lambda url: url != file.as_uri(), lambda route: route.abort())
    page.on("request", lambda request: events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(str(event)))
    page.goto(file.as_uri())
    for summary in page.locator("details:not([open]) summary").element_handles():
        summary.click()
    return page, [event for event in events if event != file.as_uri()]


def test_the_watch_on_requests_sees_one(browser, tmp_path):
    (tmp_path / "leak.html").write_text(HOSTILE_TEXTS[1])
    assert "http://127.0.0.1:9/a.png" in visit(browser, tmp_path / "leak.html")[1]


@pytest.mark.parametrize("bypass_csp", [False, True])
def test_hostile_text_stays_text_and_no_request_leaves(browser, hostile, bypass_csp):
    page, events = visit(browser, hostile[1], bypass_csp=bypass_csp)
    assert events == []
    assert page.title() == "<u>run.toml · tokenmill report"
    assert page.locator("script, u, a, iframe, body style, body meta, [onerror]").count() == 0
    assert page.locator("img").count() == 4
    assert page.evaluate(ALL_IMAGES_DRAWN)
    batches = page.inner_text("#batches")
    for text in [
        *HOSTILE_TEXTS[:5],
        r"\x1b[31mred",
        r"\u202eright",
        "<img src=x onerror=alert(1)>",
    ]:
        assert text in batches
    assert r"<i>$\frac{$</i>\x1b[5m水" in page.inner_text("#mixture")
    assert "<img src=x onerror=alert(1)>" in page.inner_text("#drops")


def test_the_page_has_the_plan_and_the_drops_and_fits_a_phone(browser, hostile):
    page, _ = visit(browser, hostile[1], viewport={"width": 380, "height": 700})
    plan = json.loads(command("plan", hostile[0], "--json"))
    assert page.locator(".tile dd").all_inner_texts()[:2] == ["6", f"{plan['run']['tokens']:,}"]
    rows = page.locator("#packings tbody td:nth-child(2)").all_inner_texts()
    assert rows == [str(counts["rows"]) for counts in plan["packings"].values()]
    dropped = json.loads(command("info", hostile[0].parent / "bad", "--json"))["dropped"]
    cells = page.locator("#drops td:nth-child(2), #drops td:nth-child(3)").all_inner_texts()
    assert dict(zip(cells[::2], map(int, cells[1::2]), strict=True)) == dropped
    assert page.locator("summary").all_inner_texts() == [f"Step {n} 4 of 4 rows" for n in (0, 3, 5)]
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    assert str(hostile[0].parent) not in hostile[1].read_text()


@pytest.mark.filterwarnings("error")
def test_one_row_of_bare_ids_in_an_endless_masked_run(browser, tmp_path):
    cache_of(tmp_path / "ids", [[7, 8, 9]], mask_id=3)
    flags = "--seq-len", 8, "--global-batch-size", 1, "--epochs", "inf", "--objective", "masked_lm"
    command("report", tmp_path / "ids", *flags, "--out", tmp_path / "page.html", "--show-text")
    page, events = visit(browser, tmp_path / "page.html")
    assert events == []
    assert page.evaluate(ALL_IMAGES_DRAWN)
    assert page.locator(".tokens").first.locator(".masked, .kept, .replaced").count() > 0
    assert "Nothing was dropped" in page.inner_text("#drops")


def test_a_file_that_is_no_page_is_not_overwritten(hostile):
    with pytest.raises(tokenmill.TokenmillError, match="is not a page"):
        command("report", hostile[0], "--out", hostile[0])


def test_a_drop_is_a_share_of_its_own_unit(tmp_path):
    cache = text_cache(tmp_path / "all", {"a.jsonl": ["seven b", "", "seven b", "", "two"]})
    unique = tokenmill.dedup(cache, tmp_path / "unique", workers=1, progress=False)
    assert sorted(measures.drops(open_dataset(unique))) == [
        ("duplicate documents", 1, 5, "records"),
        ("empty", 2, 5, "records"),
        ("tokens in duplicate documents", 8, 20, "tokens"),
    ]


def test_the_histogram_counts_every_document(tmp_path, monkeypatch):
    monkeypatch.setattr(measures, "_BLOCK_DOCUMENTS", 37)
    sizes = np.array([1, 2, 256, *varied(200, 300)])
    found = measures.lengths(open_dataset(cache_of(tmp_path, numbered(sizes), per_shard=50)))
    np.testing.assert_equal(found.documents, np.histogram(sizes, found.edges)[0])
    np.testing.assert_equal(found.tokens, np.histogram(sizes, found.edges, weights=sizes)[0])
    assert found.longest == sizes.max()


@pytest.mark.parametrize("size", [600, 3000, 40000])
def test_the_buffer_that_is_drawn_mixes_like_a_real_one(size):
    chance, buffer, order = random.Random(0), list(range(min(size, 1024))), []
    for row in range(len(buffer), size):
        order.append(buffer[slot := chance.randrange(1024)])
        buffer[slot] = row
    order += chance.sample(buffer, len(buffer))
    drawn = measures.buffer_mixing(size)
    quantiles = [0.05, 0.25, 0.5, 0.75, 0.95]
    real = np.quantile(order - np.arange(size), quantiles)
    np.testing.assert_allclose(
        np.quantile(drawn.rows - drawn.turns, quantiles), real, rtol=0.1, atol=50
    )


def test_the_plots_of_order_and_mixture_follow_the_real_run(tmp_path):
    for name, length in {"long": 8, "short": 2}.items():
        cache_of(tmp_path / name, numbered([length] * 300))
    keys = {"seq_len": 8, "global_batch_size": {0: 16, 20: 64}, "epochs": math.inf}
    mixture = {"sources": {"long": "long", "short": "short"}, "schedule": {25: {"short": 1}}}
    path = recipe(
        tmp_path / "run.toml", **keys, **mixture, packing="split", shuffle={"block_tokens": 32}
    )
    subject, loader = InspectedRun([str(path)]), tokenmill.load_recipe(path)
    course = measures.history(subject)
    assert 25 in course.steps
    steps = [[row[0] for row in loader.trace(step)] for step in range(course.steps[-1])]
    for index, shares in enumerate(course.shares.T):
        tokens = Counter()
        for step in steps[course.steps[index] : course.steps[index + 1]]:
            for piece in step:
                tokens[piece.source] += piece.length
        np.testing.assert_allclose(shares, [tokens[n] / tokens.total() for n in ("long", "short")])
    documents = [piece.document for step in steps for piece in step if piece.source == "short"]
    mixing = measures.own_mixing(subject.run, "short")
    assert mixing.rows.tolist() == [documents[turn] for turn in mixing.turns]


def test_the_page_tells_apart_the_caches_that_stages_read_alone(tmp_path):
    for name, length in {"first": 8, "second": 72}.items():
        cache_of(tmp_path / name, numbered([length] * 20))
    (path := tmp_path / "run.toml").write_text(
        "seq_len = 8\nglobal_batch_size = 2\n"
        'stages = [{data = "first", steps = 5}, {data = "second", steps = 9}]\n'
    )
    course = measures.history(InspectedRun([str(path)]))
    assert course.steps.tolist() == [0, 5, 14] and course.shares.tolist() == [[1, 0], [0, 1]]
    np.testing.assert_allclose(course.epochs[:, -1], [0.5, 0.1])
    command("report", path, "--out", tmp_path / "page.html")
    assert "the greatest is 72" in (tmp_path / "page.html").read_text()
