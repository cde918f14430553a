"""The HTML dump in a real browser. These tests fail, and do not skip, without Graphviz or Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import oarlock
from oarlock import static


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.fail("these tests need chromium, chromium-browser or google-chrome on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        # Chromium refuses to start its sandbox as root.
        yield playwright.chromium.launch(executable_path=path, chromium_sandbox=not is_root)


@pytest.fixture
def open_dump(browser, tmp_path):
    """Opens a dump offline. Afterwards, checks that it loaded nothing and that nothing went wrong."""
    page = browser.new_page(viewport={"width": 1300, "height": 900}, offline=True)
    path = tmp_path / "dump.html"
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))

    def open_page(subject):
        static.dump(subject, path)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []


@pytest.fixture
def page(open_dump):
    with static.name_scope("encoder"):
        hidden = static.nn.fc(static.data("x", [None, 8], "float32"), 4, activation="relu")
    return open_dump(static.plan(static.default_main_program(), "gpu", [hidden]))


def box(page, title):
    return page.locator(".node").filter(has=page.get_by_text(title, exact=True))


def centre(locator):
    frame = locator.bounding_box()
    return frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2


def test_a_click_shows_shapes_attributes_and_the_source_line(page):
    box(page, "matmul").click()
    for text in (
        "float32[x.0, 8]",
        "float32[x.0, 4]",
        "transpose_x",
        "gpu float32",
        "hidden = static.nn.fc(",
    ):
        expect(page.locator("#details")).to_contain_text(text)
    page.keyboard.press("Escape")
    expect(page.locator(".selected")).to_have_count(0)


def test_an_input_links_to_the_transform_that_made_it(page):
    box(page, "matmul").click()
    page.get_by_role("button", name="x@gpu:0").click()
    expect(page.locator("#details h2")).to_have_text("copy cpu → gpu:0")
    expect(page.locator("#details")).to_contain_text("the kernel runs on gpu:0")


def test_dragging_pans_and_selects_nothing(page):
    x, y = centre(box(page, "relu"))
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 120, y - 70, steps=5)
    page.mouse.up()
    assert centre(box(page, "relu")) == pytest.approx((x + 120, y - 70), abs=1)
    expect(page.locator(".selected")).to_have_count(0)


def test_the_wheel_zooms_about_the_pointer_and_fit_undoes_it(page):
    relu = box(page, "relu")
    before, pointer = relu.bounding_box(), centre(relu)
    view = page.locator("#canvas svg").get_attribute("viewBox")
    page.mouse.move(*pointer)
    page.mouse.wheel(0, -300)
    expect(page.locator("#canvas svg")).not_to_have_attribute("viewBox", view)
    assert relu.bounding_box()["width"] > 1.5 * before["width"]
    assert centre(relu) == pytest.approx(pointer, abs=2)
    page.get_by_role("button", name="Fit").click()
    assert relu.bounding_box() == pytest.approx(before, abs=1)


def test_search_marks_its_matches_and_steps_through_them(page):
    page.keyboard.press("/")
    page.keyboard.type("Encoder")
    expect(page.locator(".match")).to_have_count(3)
    for key, title in (
        ("Enter", "matmul"),
        ("Enter", "add"),
        ("Shift+Enter", "matmul"),
        ("Shift+Enter", "relu"),
    ):
        page.keyboard.press(key)
        expect(page.locator("#details h2")).to_have_text(title)
    expect(page.locator("#count")).to_have_text("3 of 3")
    page.fill("#search", "no such op")
    expect(page.locator("#count")).to_have_text("0 found")


def test_the_page_holds_the_text_too(page):
    page.get_by_role("button", name="Text").click()
    expect(page.locator("#canvas")).to_be_hidden()
    expect(page.locator("#text")).to_contain_text("peak memory:")
    page.get_by_role("button", name="Text").click()
    expect(box(page, "relu")).to_be_in_viewport()


@pytest.mark.parametrize("name", ['"><script>', "</script><img src=x onerror=alert(1)>", "<!--<script>"])
def test_a_name_stays_text(open_dump, name):
    with static.name_scope(name):
        oarlock.tanh(static.data(name, [None], "float32"))
    page = open_dump(static.default_main_program())
    box(page, "tanh").click()
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#details h2")).to_have_text(name)
    expect(box(page, name)).to_have_count(1)
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_a_program_of_2000_ops_opens_legibly_and_can_be_searched(open_dump):
    hidden = static.data("x", [None, 16], "float32")
    for layer in range(130):
        with static.name_scope(f"layer{layer}"):
            hidden = hidden + static.nn.fc(hidden, 16, activation="tanh")
    oarlock.optimizer.SGD(0.1).minimize(hidden.mean())
    assert len(static.default_main_program().global_block().ops) >= 2000
    page = open_dump(static.default_main_program())
    first = page.locator("#n0")
    expect(first).to_be_in_viewport()
    assert first.bounding_box()["width"] > 50
    page.get_by_role("button", name="Fit").click()
    page.fill("#search", "tanh_77.")
    page.keyboard.press("Enter")
    expect(page.locator("#details")).to_contain_text("layer77")
    assert centre(page.locator(".node.selected")) == pytest.approx(centre(page.locator("#canvas")), abs=5)
