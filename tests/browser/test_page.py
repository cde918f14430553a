"""The HTML dump in a real browser. These tests fail, and do not skip, without Chromium."""

import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import oarlock
from oarlock import nn, profiler, static
from support.random_graphs import random_graph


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

    def open_page(subject, **options):
        static.dump(subject, path, **options)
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


def test_an_ops_details_define_its_short_sizes(open_dump):
    pool = nn.functional.max_pool2d
    pooled = pool(pool(static.data("x", [1, 1, None, 4]), 2), 2).tanh()
    page = open_dump(static.plan(static.default_main_program(), "cpu", [pooled], mode="reference"))
    box(page, "tanh").click()
    for text in ("(n1-2)//2+1", "(x.2-2)//2+1"):
        expect(page.locator("#details")).to_contain_text(text)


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
    page.keyboard.type("Encoder op")
    expect(page.locator(".match")).to_have_count(4)  # The copy of x is the first.
    page.keyboard.press("Enter")
    for key, title in (
        ("Enter", "matmul"),
        ("Enter", "add"),
        ("Shift+Enter", "matmul"),
        ("Shift+Enter", "copy cpu → gpu:0"),
        ("Shift+Enter", "relu"),
    ):
        page.keyboard.press(key)
        expect(page.locator("#details h2")).to_have_text(title)
    expect(page.locator("#count")).to_have_text("4 of 4")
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
        oarlock.exp(oarlock.tanh(static.data(name, [None], "float32")))
    page = open_dump(static.default_main_program())
    box(page, "tanh").click()
    page.locator("#details table").get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#details h2")).to_have_text(name)
    expect(box(page, name)).to_have_count(1)
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.relu = nn.Linear(16, 16), nn.Linear(16, 16), nn.ReLU()

    def forward(self, x):
        return self.relu(x + self.second(self.relu(self.first(x))))


def model_output(blocks=2):
    stages = ((name, nn.Sequential(*(Block() for _ in range(blocks)))) for name in ("lower", "upper"))
    return nn.Sequential(*stages)(static.data("x", [None, 16], "float32"))


def closed(page, title):
    return page.locator(".closed").filter(has=page.get_by_text(title, exact=True))


def heading(page, title):
    return page.locator(".heading").filter(has=page.get_by_text(title, exact=True))


def expect_closed(page, *titles):
    expect(page.locator(".closed > .title")).to_have_text(list(titles))


def test_layers_start_closed_and_open_and_close_on_a_click(open_dump):
    model_output()
    page = open_dump(static.default_main_program())
    expect_closed(page, "lower", "upper")
    expect(page.locator(".node")).to_have_count(1)
    closed(page, "lower").click()
    expect_closed(page, "lower.0", "lower.1", "upper")
    closed(page, "lower.0").click()
    # The layer that is called twice is drawn as its two ops.
    expect(box(page, "relu")).to_have_count(2)
    heading(page, "lower").click()
    expect_closed(page, "lower", "upper")
    closed(page, "upper").click(modifiers=["Shift"])
    expect_closed(page, "lower")
    page.get_by_role("button", name="Top level").click()
    expect_closed(page, "lower", "upper")


def test_search_opens_the_way_to_each_match_and_closes_the_last(open_dump):
    model_output()
    page = open_dump(static.default_main_program())
    page.fill("#search", "1.second matmul")
    expect(page.locator(".found")).to_have_text(["1 found", "1 found"])
    for stage in ("lower", "upper"):
        page.keyboard.press("Enter")
        expect(page.locator(".node.selected")).to_be_in_viewport()
        expect(page.locator("#details nav button")).to_have_text([stage, f"{stage}.1", "second"])
    expect(heading(page, "lower")).to_have_count(0)
    page.fill("#search", "lower.0")
    page.keyboard.press("Enter")
    expect(page.locator("#count")).to_have_text("1 of 1")
    expect(page.locator(".closed.selected > .title")).to_have_text("lower.0")


def test_a_closed_layer_shows_its_transforms_and_leads_to_them(open_dump):
    page = open_dump(static.plan(static.default_main_program(), "gpu", [model_output()]))
    expect(closed(page, "lower").locator(".chip")).to_have_text(["copy cpu → gpu:0"])
    closed(page, "lower").locator(".chip").click()
    expect(page.locator(".node.transform.selected")).to_be_in_viewport()
    expect(page.locator("#details")).to_contain_text("the kernel runs on gpu:0")


def test_a_profile_colours_boxes_by_time(open_dump):
    result, executor = model_output(), static.Executor(oarlock.CPUPlace())
    executor.run(static.default_startup_program())
    with profiler.profiler("CPU") as profile:
        executor.run(feed={"x": np.ones((4, 16), "float32")}, fetch_list=[result])
    # One matmul of each stage is given a known time, and every other event none.
    seconds = {"lower.0.first": 0.001, "upper.1.second": 0.003}
    for event in profile.events():
        is_matmul = event.work and event.work.main.type == "matmul"
        event.end = event.start + (seconds.pop(event.work.main.layer, 0) if is_matmul else 0)
    page = open_dump(static.default_main_program(), profile=profile)
    expect(page.locator(".closed > .time")).to_have_text(["1 ms · 25.0%", "3 ms · 75.0%"])
    expect(page.locator(".hot > .title")).to_have_text(["upper"])

    def fills():
        return page.locator(".closed > .outline").evaluate_all("all => all.map(each => each.style.fill)")

    assert len(set(fills())) == 2
    page.get_by_role("button", name="Time", exact=True).click()
    assert len(set(fills())) == 1


def test_layers_that_form_a_cycle_are_drawn(open_dump):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    first(second(first(static.data("x", [None, 4], "float32"))))
    page = open_dump(static.default_main_program())
    expect(page.locator(".closed")).to_have_count(2)
    expect(page.locator(".edge .head")).to_have_count(3)


def test_constants_go_with_their_readers_and_many_feeds_share_a_box(open_dump):
    scales = [oarlock.full([1], float(number)) for number in range(2)]
    hidden = oarlock.concat([static.data(f"x{number}", [4], "float32") for number in range(20)])
    for name, scale in zip(("lower", "upper"), scales, strict=True):
        with static.name_scope(name):
            hidden = oarlock.concat([oarlock.tanh(hidden * scale)] * 2)
    page = open_dump(static.default_main_program())
    expect(closed(page, "feeds")).to_contain_text("20 tensors")
    expect(box(page, "fill_constant")).to_have_count(0)
    closed(page, "upper").click()
    expect(box(page, "fill_constant")).to_have_count(1)


def test_an_empty_program_opens(open_dump):
    expect(open_dump(static.Program()).locator("#details")).to_contain_text("0 ops")


# Counts the items that overlap a sibling, or stick out of their box.
COUNT_COLLISIONS = """() => boxes.flatMap((box) => box.children.filter((a) =>
  !(a.x >= 0 && a.y >= 0 && a.x + a.width <= box.width && a.y + a.height <= box.height) ||
  box.children.some((b) =>
    a !== b && a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height)
)).length"""


@pytest.mark.parametrize("seed", range(4))
def test_nothing_overlaps_in_a_random_plan(open_dump, seed):
    graph = random_graph(seed)
    page = open_dump(static.plan(graph.program, "gpu", graph.fetches))
    page.get_by_role("button", name="Open all").click()
    assert page.evaluate(COUNT_COLLISIONS) == 0


@pytest.mark.parametrize("kind", ["flat", "layered", "planned"])
def test_10000_ops_are_drawn_with_few_elements(open_dump, kind):
    if kind == "flat":
        hidden = static.data("x", [None, 16], "float32")
        for _ in range(660):
            hidden = hidden + static.nn.fc(hidden, 16, activation="tanh")
    else:
        hidden = model_output(blocks=180)
    oarlock.optimizer.SGD(0.1).minimize(hidden.mean())
    program = static.default_main_program()
    assert len(program.global_block().ops) >= 10_000
    page = open_dump(static.plan(program, "cpu", mode="reference") if kind == "planned" else program)
    drawn = page.locator("#canvas svg *")
    expect(box(page, "x")).to_be_in_viewport()
    assert box(page, "x").bounding_box()["width"] > 50
    assert drawn.count() < 1000
    page.fill("#search", "matmul_177.")
    page.keyboard.press("Enter")
    assert centre(page.locator(".node.selected")) == pytest.approx(centre(page.locator("#canvas")), abs=5)
    page.get_by_role("button", name="Open all").click()
    assert drawn.count() < 3000
    assert page.evaluate(COUNT_COLLISIONS) == 0
    page.get_by_role("button", name="Fit").click()
    assert drawn.count() < 10
