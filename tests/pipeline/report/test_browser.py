"""The page in headless Chromium, which must be on PATH."""

import shutil
from datetime import UTC, datetime

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from support.data import normal, vectors
from support.report import charts, packed, report, shop

pytestmark = pytest.mark.slow

QUIET = "gpu quic background-networking component-update sync"
PATIENCE = 120_000


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "install Chromium, such as Debian's package `chromium`"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[f"--disable-{name}" for name in QUIET.split()])


@pytest.fixture
def visit(browser):
    """Opens an output's report. The test fails on any request, or any error, such as a request that was blocked."""
    page = browser.new_page(viewport={"width": 1200, "height": 700}, offline=True, has_touch=True)
    page.set_default_timeout(PATIENCE)
    requests, errors, opened = [], [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)

    def go(output):
        opened.append(report(output).as_uri())
        page.goto(opened[-1])
        return page

    yield go
    page.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == opened


def drawn(page, selector):
    """A chart, once it has been scrolled to and has drawn itself."""
    chart = page.locator(selector).first
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".main-svg").first).to_be_attached()
    return chart


def test_charts_sorting_and_search(tmp_path, visit):
    page = visit(packed(tmp_path, shop(), id="id", label="label", bits=2))
    expect(drawn(page, "[data-chart=curve]").locator(".legend")).to_contain_text("this run")
    expect(page.locator(".classes tbody td").first).to_have_text("score")
    names = page.locator(".features .name")
    expect(names.last).to_have_text("flag")
    page.get_by_role("button", name="Missing").click()
    expect(names.first).to_have_text("age")
    page.get_by_role("button", name="Error").click()
    page.get_by_role("button", name="Error").click()
    expect(names.first).to_have_text("flag")
    page.get_by_role("searchbox").fill("SCO")
    expect(names).to_have_text(["score"])
    histogram = drawn(page, ".gallery .chart")
    expect(histogram.locator(".barlayer .point")).to_have_count(48)
    expect(histogram.locator(".scatterlayer .point")).to_have_count(4)
    expect(histogram.locator(".shapelayer path")).to_have_count(2)


def test_users_text_stays_text(tmp_path, visit):
    names = ["<script>", "</script><i>a</i>", "<b>bold</b>", "{{ 7 * 7 }} &amp;"]
    table = dict(zip(names, normal(4, 200), strict=True)) | {"<u>": np.array(["<s>x</s>", "<br>"] * 100)}
    table["<script>"][0] = np.inf  # So that a warning names it.
    fit = packed(tmp_path / "a", table, label="<u>")
    scripts = visit(packed(tmp_path / "plain", shop(50))).locator("script").count()
    page = visit(packed(tmp_path / "b", table, label="<u>", fit=fit))
    assert sorted(page.locator(".features .name").all_inner_texts()) == sorted(names)
    assert sorted(page.locator("figcaption b").all_inner_texts()) == sorted(names)
    expect(page.locator(".notices")).to_contain_text("saturate in <script>")
    expect(drawn(page, "[data-chart=drift]").locator(".point")).to_have_count(4)
    assert sorted(page.locator(".drift td .name").all_inner_texts()) == sorted(names)
    assert sorted(page.locator(".classes td .name").all_inner_texts()) == sorted(names)
    assert page.locator(".classes th .name").all_inner_texts() == ["<br>", "<s>x</s>"]
    expect(page.locator("script")).to_have_count(scripts)
    expect(page.locator("u, s, td i, td b")).to_have_count(0)


def test_4096_features_draw_only_what_is_seen(tmp_path, visit):
    output = packed(tmp_path, {"x": vectors(normal(64, 4096))}, bits=4)
    page = visit(output)
    assert (output / "report.html").stat().st_size < 8_000_000
    expect(page.locator(".place")).to_have_text("1–12 of 4,096")
    expect(page.locator(".gallery .main-svg")).to_have_count(0)
    page.get_by_role("button", name="Next features").click()
    expect(page.locator(".place")).to_have_text("13–24 of 4,096")
    page.get_by_role("searchbox").fill("x[4095]")
    expect(page.locator("figcaption b")).to_have_text(["x[4095]"])
    expect(drawn(page, ".gallery .chart").locator(".barlayer .point")).to_have_count(48)
    assert page.locator("*").count() < 2000


def press_tab_until(page, target):
    """Move the focus to an element with the Tab key alone."""
    for _ in range(80):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail("Tab does not reach the element")


@pytest.mark.parametrize("device", ["keyboard", "touch"])
def test_explanations_and_chart_values_need_no_mouse(tmp_path, visit, device):
    output = packed(tmp_path, shop(), id="id", label="label", bits=2)
    page = visit(output)
    (data,) = charts(output / "report.html")

    def use(control):
        if device == "touch":
            control.tap()
        else:
            press_tab_until(page, control)
            page.keyboard.press("Enter")

    use(page.locator(".curve summary"))
    shown = [line.split("\t") for line in page.locator(".curve tbody tr").all_inner_texts()]
    assert [(cells[0].strip(), int(cells[1]), float(cells[2])) for cells in shown] == [
        (point["flags"], point["bytes"], pytest.approx(point["held_out_error"], rel=0.01)) for point in data["curve"]
    ]
    use(page.get_by_role("button", name="Missing"))
    use(page.locator(".features .hints summary"))
    assert page.locator(".features dt:visible").all_inner_texts() == page.locator(".features th").all_inner_texts()[1:]
    expect(page.get_by_text("null or NaN")).to_be_visible()
    use(page.get_by_label("Values of age"))
    (age,) = (row for row in data["features"] if row["name"] == "age")
    expect(page.locator(".gallery td:last-child")).to_have_text([f"{count:,}" for count in age["histogram"]["counts"]])
    expect(page.locator("main [title]")).to_have_count(0)
    assert page.locator(".scroll").count() == page.locator(".scroll[tabindex='0']").count()


LONG = "customer_behaviour_rolling_window_aggregate_purchase_amount_last_{}_days"
# Each line of each visible text under an element, as a box.
TEXT_BOXES = """element => {
  const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), boxes = [];
  while (texts.nextNode()) {
    const range = document.createRange();
    range.selectNodeContents(texts.currentNode);
    if (texts.currentNode.data.trim()) boxes.push(...[...range.getClientRects()].map((box) => box.toJSON()));
  }
  return boxes;
}"""


def overlap(a, b):
    return all(
        min(a[end], b[end]) - max(a[start], b[start]) > 2 for start, end in [("left", "right"), ("top", "bottom")]
    )


@pytest.mark.parametrize("width", [360, 1200])
def test_long_names_on_a_narrow_screen_in_a_wide_font(tmp_path, visit, width):
    table = {LONG.format(days): values for days, values in enumerate(normal(10, 600))}
    table |= {"label": np.array([f"a_long_class_name_{row % 12}" for row in range(600)]), "empty": np.full(600, np.nan)}
    fit = packed(tmp_path / "a", table, label="label", bits=2, nullable=["*"])
    page = visit(packed(tmp_path / "b", table | {LONG.format(3): normal(1, 600)[0] + 9}, label="label", fit=fit))
    page.set_viewport_size({"width": width, "height": 700})
    page.add_style_tag(content="body { font-family: 'DejaVu Sans' }")
    for summary in page.locator("summary").all():
        summary.tap()
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")

    assert len(page.locator(".warning b").first.evaluate(TEXT_BOXES)) == 1
    boxes = page.locator(".classes table").evaluate(TEXT_BOXES)
    assert not any(overlap(a, b) for index, a in enumerate(boxes) for b in boxes[:index])
    page.locator(".scroll").evaluate_all("all => all.forEach((element) => (element.scrollLeft = element.scrollWidth))")
    for place in (".features td:has(.name)", ".drift td:has(.name)", ".classes td:has(.name)", "figcaption"):
        cell = page.locator(place, has_text=LONG.format(3))
        frame, last_line = cell.bounding_box(), cell.locator(".name, b").evaluate(TEXT_BOXES)[-1]
        assert 0 <= frame["x"] <= last_line["left"] and last_line["right"] <= min(frame["x"] + frame["width"], width)
    expect(page.locator("time")).to_contain_text(str(datetime.now(UTC).year))


def test_every_drifted_feature_is_named_and_has_its_figures(tmp_path, visit):
    fit = packed(tmp_path / "a", {"x": vectors(normal(1000, 40))})
    page = visit(packed(tmp_path / "b", {"x": vectors(normal(1000, 40, seed=1) + 3 * (np.arange(40) >= 10))}, fit=fit))
    drifted = {f"x[{index}]" for index in range(10, 40)}
    assert set(page.locator(".names li").all_inner_texts()) == drifted
    marked = set()
    for _ in range(3):
        marked |= set(page.locator("tr.drifted .name").all_inner_texts())
        page.get_by_role("button", name="Next changes").tap()
    assert marked == drifted
    page.get_by_label("Search changes").fill("x[3]")
    expect(page.locator(".drift td.drifted")).to_have_text(["no"])
