"""The page of `mpiad explain`, in a real browser."""

import os
import re
import shutil

import pytest
import simulating
from playwright.sync_api import sync_playwright

from mpiad import cli
from mpiad.cli import streams

CHROMIUM = os.environ.get("MPIAD_TEST_BROWSER") or shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

HALO = """
    west = rank - 1 if rank else MPI.PROC_NULL
    east = rank + 1 if rank < size - 1 else MPI.PROC_NULL
    comm.Sendrecv(a[-2:-1], east, 1, a[:1], west, 1)
    comm.Sendrecv([a[1:2], MPI.DOUBLE], west, 2, recvbuf=a[-1:], source=east, recvtag=2)
    """
CROSSED = """
    if rank == 0:
        comm.Send(a[:1], dest=1)
        comm.Send(a[1:], dest=1)
    else:
        early = comm.Irecv(b, source=0, tag=0)
        late = comm.Irecv(c, source=0, tag=0)
        late.Wait()
        early.Wait()
    """
# As a Krylov solver has them, but with no two rounds alike, so that nothing is folded.
ROUNDS = "".join(
    f"comm.Sendrecv(a, right, {tag}, b, left)\ncomm.Allreduce(a, c)\n" for tag in range(7)
)

# Whether all of an element is in the window, and no box around it cuts any of it off.
IS_WHOLE = """element => {
    const box = element.getBoundingClientRect();
    const holds = (outer) => box.top >= outer.top - 1 && box.bottom <= outer.bottom + 1
        && box.left >= outer.left - 1 && box.right <= outer.right + 1;
    for (let around = element.parentElement; around; around = around.parentElement) {
        const clips = getComputedStyle(around).overflow !== "visible";
        if (clips && !holds(around.getBoundingClientRect())) return false;
    }
    return box.width > 0 && holds({top: 0, left: 0, bottom: innerHeight, right: innerWidth});
}"""
# Whether a point of a step's line, away from its ends, is what the reader sees at that place.
IS_SEEN = """target => [0.15, 0.3, 0.6].some((part) => {
    const along = Math.min(part * target.getTotalLength(), 500 * part);
    const {x, y} = target.getPointAtLength(along).matrixTransform(target.getScreenCTM());
    return document.elementsFromPoint(x, y).includes(target)
        && !document.elementFromPoint(x, y).closest("header, .ranks");
})"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, timeout=60_000)


@pytest.fixture
def open_page(browser, tmp_path, monkeypatch):
    """From a program's body to its page, which must raise no error."""
    monkeypatch.setattr(streams, "reserve_output", lambda: os.dup(1))
    pages, errors = [], []

    def open_(ranks, body, width=1280, theme="light"):
        path = tmp_path / "a page.html"
        script = simulating.write(tmp_path, body)
        cli.main(["explain", str(script), "-n", str(ranks), "-o", str(path)])
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_
    for page in pages:
        page.close()
    assert not errors


def story(page):
    texts = page.locator("dl:visible > *").all_inner_texts()
    return dict(zip(texts[::2], texts[1::2]))


def place(page):
    return page.inner_text("#place")


@pytest.mark.parametrize("width", [390, 640, 1280])
def test_a_step_shows_its_line_call_adjoint_and_reason_whole(open_page, width):
    page = open_page(2, CROSSED, width)
    page.click("#next")
    page.click("#next")
    told = story(page)
    assert "comm.Send(a[1:], dest=1)" in told["Line"]
    assert told["Forward"] == "Send on rank 0 to Irecv on rank 1, tag 0"
    assert told["Adjoint"].startswith("Isend on rank 1 to Recv on rank 0, tag 0")
    page.click("#back")
    assert "held back" in story(page)["Reason"]
    for entry in page.locator("dl:visible dd").all():
        assert entry.evaluate(IS_WHOLE) and entry.bounding_box()["width"] > 0.7 * width
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_halo_is_told_with_its_buffers_and_its_end_ranks(open_page):
    page = open_page(3, HALO, 640)
    page.keyboard.press("ArrowRight")
    assert story(page)["Reason"] == (
        "Rank 1 sends the cotangent of a[:1] back to rank 0 and then sets it to zero, since the "
        "receive overwrote those values; rank 0 adds what arrives to the cotangent of a[-2:-1]. "
        "On rank 0 this Sendrecv has PROC_NULL as its source, so its adjoint only receives."
    )
    page.keyboard.press("End")
    assert place(page) == "8 of 8, adjoint"
    page.locator("#source div", has_text="MPI.DOUBLE").click()
    assert re.search(r"cotangent of a\[-1:\] .* cotangent of a\[1:2\]", story(page)["Reason"])
    assert "Recv on rank 0; Sendrecv on rank 1; Send on rank 2" in page.inner_text("table")


def test_a_counterpart_is_named_and_in_view_under_the_ranks_headings(open_page):
    page = open_page(8, ROUNDS, 1024)
    assert place(page) == "126 steps"
    for step in range(1, 127, 4):
        page.evaluate(f"show({step})")
        (twin,) = page.locator(".target.twin").all()
        assert page.inner_text("dl:visible button") == f"Step {twin.get_attribute('data-step')}"
        assert twin.evaluate(IS_SEEN) and page.locator(".target.now").evaluate(IS_SEEN), step
        assert page.locator(".link.twin").evaluate("e => getComputedStyle(e).opacity") == "1"
    for pane in page.locator("#pictures .pane").all():
        assert pane.locator(".ranks").bounding_box()["y"] == pane.bounding_box()["y"]
    assert page.locator("#adjoint .pane").evaluate("pane => pane.scrollTop") > 0


def test_each_of_two_messages_from_one_line_has_its_own_adjoint(open_page):
    body = "for tag in (10, 11): comm.Recv(b, 0, tag) if rank else comm.Send(a, 1, tag)"
    page = open_page(2, body)
    page.click("#next")
    assert page.locator(".link.twin text").all_text_contents() == ["tag 10"]
    page.click("dl:visible button")
    assert place(page) == "4 of 4, adjoint"


def test_a_message_is_picked_beside_its_arrow_and_by_its_call_line_and_row(open_page):
    page = open_page(2, CROSSED)
    x, y = page.locator('.target[data-step="2"]').evaluate(
        """target => {
            const point = target.getPointAtLength(0.15 * target.getTotalLength());
            const {x, y} = point.matrixTransform(target.getScreenCTM());
            return [x, y];
        }"""
    )
    clicks = [
        lambda: page.mouse.click(x, y + 4),
        page.locator("#forward [data-call] text", has_text="Send:11").click,
        page.locator("#source div", has_text="a[1:]").click,
        page.locator("tr", has_text="program.py:11").click,
    ]
    for click in clicks:
        page.keyboard.press("Home")
        click()
        assert place(page) == "2 of 4, forward"


def test_the_first_send_is_the_first_step(open_page):
    page = open_page(2, CROSSED)
    page.click("#next")
    assert "a[:1]" in story(page)["Line"]


def test_a_receive_that_nobody_sends_to_is_a_step(open_page):
    page = open_page(2, "if rank: comm.Recv(b, 0, 3)")
    assert place(page) == "1 step"
    page.click("#next")
    told = story(page)
    assert told["Forward"] == "Recv on rank 1 from rank 0, tag 3"
    assert told["Reason"].startswith("No rank sends")


def brightness(colour):
    """The relative luminance that WCAG defines, of a colour such as "rgb(1, 2, 3)"."""
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_both_themes_can_be_read(open_page, theme):
    page = open_page(3, HALO, theme=theme)
    page.click("#next")

    def style(selector, name):
        return page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")

    assert (brightness(style("body", "backgroundColor")) < 0.1) == (theme == "dark")
    colours = [style(part, "color") for part in ("#source span", "#next", "#legend .stuck")]
    colours += [style(part, "fill") for part in ("tspan", ".link.now", ".link.twin")]
    for colour in colours:
        for behind in ("body", "#source .lit"):
            pair = brightness(colour), brightness(style(behind, "backgroundColor"))
            assert (max(pair) + 0.05) / (min(pair) + 0.05) >= (4.5 if behind == "body" else 3)
    assert page.locator("#next").bounding_box()["height"] >= 44
    assert page.title() == "a page: program.py on 3 ranks"
    assert re.search(r"(?s)red: .*faded: ", page.inner_text("#legend"))
