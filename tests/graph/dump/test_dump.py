"""Dumps of programs and plans, in each format. `browser/` tests what the HTML page does."""

import json
import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import oarlock
from oarlock import nn, profiler, static
from support.random_graphs import random_graph

needs_graphviz = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz's dot is not on PATH")

AWKWARD_NAMES = [
    '"><script>',
    "</script><b>",
    "<b>bold</b>",
    "a\\nb\\N\\G\\",
    'quote\\"',
    "{a|<port>b}",
    "node:port",
    "&lt;&amp;&#65;",
    "$svg ${data}",
    "größe 权重",
]


def dumped(subject, path):
    static.dump(subject, path)
    return path.read_text(encoding="utf-8")


def as_data(subject, tmp_path):
    return json.loads(dumped(subject, tmp_path / "graph.json"))


def drawn(subject, tmp_path):
    return ElementTree.fromstring(dumped(subject, tmp_path / "graph.svg"))


def texts(element):
    return [text.text for text in element.findall(".//{*}text")]


def node_titled(data, title):
    (node,) = (node for node in data["nodes"] if node["title"] == title)
    return node


def groups_round(data, title):
    groups = {group["id"]: group for group in data["groups"]}
    labels, name = [], node_titled(data, title)["group"]
    while name:
        labels.insert(0, groups[name]["label"])
        name = groups[name]["parent"]
    return labels


def edges(data):
    titles = {node["id"]: node["title"] for node in data["nodes"]}
    return {(titles[edge["source"]], titles[edge["target"]]): edge["kind"] for edge in data["edges"]}


@pytest.fixture
def program():
    return static.default_main_program()


@pytest.fixture
def plan(program):
    x = static.data("x", [None, 8], "float32")
    with static.name_scope("encoder"), static.name_scope("first"):
        hidden = static.nn.fc(x, 4, activation="relu")
    return static.plan(program, "gpu", [hidden, oarlock.full(oarlock.shape(hidden), 1.0)])


@pytest.fixture
def without_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_text_is_what_print_shows(program, plan, tmp_path):
    assert dumped(program, tmp_path / "program.txt") == f"{program}\n"
    assert dumped(plan, tmp_path / "plan.TXT") == f"{plan}\n"


def test_json_has_shapes_dtypes_attributes_and_the_source_line(program, tmp_path):
    result = oarlock.transpose(static.data("x", [None, 8], "float32"), [1, 0])
    node = node_titled(as_data(program, tmp_path), "transpose")
    assert [(port["name"], port["dtype"], port["shape"]) for port in node["inputs"] + node["outputs"]] == [
        ("x", "float32", ["x.0", 8]),
        (result.name, "float32", [8, "x.0"]),
    ]
    assert node["attributes"] == {"perm": [1, 0]}
    assert node["source"]["text"].startswith("result = oarlock.transpose(")


def test_json_has_no_bare_nan(program, tmp_path):
    oarlock.full([2], np.nan)
    assert node_titled(as_data(program, tmp_path), "fill_constant")["attributes"]["value"] == "nan"


def test_a_reader_is_joined_to_the_latest_write(program, tmp_path):
    total = oarlock.tanh(static.data("x", [2], "float32"))
    oarlock.assign(oarlock.exp(total), total)
    oarlock.abs(total)
    assert set(edges(as_data(program, tmp_path))) == {
        ("x", "tanh"),
        ("tanh", "exp"),
        ("exp", "assign"),
        ("assign", "abs"),
    }


def test_a_program_is_grouped_by_role_and_name_scope(program, tmp_path):
    with static.name_scope("encoder"), static.name_scope("first"):
        hidden = oarlock.tanh(static.create_parameter([2], "float32"))
    oarlock.optimizer.SGD(0.1).minimize(hidden.sum())
    data = as_data(program, tmp_path)
    assert groups_round(data, "tanh") == ["encoder", "first"]
    assert groups_round(data, "sgd") == ["optimize", "encoder", "first"]


def test_a_plan_is_grouped_by_segment_name_scope_and_kernel(plan, tmp_path):
    data = as_data(plan, tmp_path)
    assert groups_round(data, "matmul") == ["step 2: segment on gpu:0", "encoder", "first", "fc_0"]
    assert (
        groups_round(data, "add")
        == groups_round(data, "relu")
        == [*groups_round(data, "matmul"), "kernel 2.2"]
    )


@pytest.fixture
def loss():
    inner = nn.Sequential(("dense", nn.Linear(8, 8)), ("squash", nn.Tanh()))
    model = nn.Sequential(("body", inner), ("head", nn.Linear(8, 8, bias_attr=False)))
    loss = model(static.data("x", [None, 8], "float32")).sum()
    oarlock.optimizer.SGD(0.1).minimize(loss)
    return loss


def profile_of(loss, mode="compiled"):
    executor = static.Executor(oarlock.CPUPlace(), mode=mode)
    executor.run(static.default_startup_program())
    with profiler.profiler("CPU") as profile:
        executor.run(feed={"x": np.ones((4, 8), "float32")}, fetch_list=[loss])
    return profile


def role_and_layer(data, group_id):
    groups = {group["id"]: group for group in data["groups"]}
    role, path = "forward", ()
    while group := groups.get(group_id):
        role = group["label"] if group["kind"] == "role" else role
        path = (group["label"], *path) if group["kind"] == "scope" else path
        group_id = group["parent"]
    return role, path


@pytest.mark.parametrize("is_planned", [False, True])
def test_layers_are_groups_under_each_role(program, loss, is_planned, tmp_path):
    subject = static.plan(program, "cpu", [loss]) if is_planned else program
    data = as_data(subject, tmp_path)
    assert node_titled(data, "tanh")["facts"]["layer"] == "body.squash"
    found = {role_and_layer(data, node["group"]) for node in data["nodes"]}
    assert {(role, ("body", "dense")) for role in ("forward", "backward", "optimize")} <= found
    assert 'label="dense"' in dumped(subject, tmp_path / "graph.dot")


@pytest.mark.parametrize("mode", ["compiled", "reference"])
@pytest.mark.parametrize("is_planned", [False, True])
def test_each_layer_has_the_time_that_the_profile_gives_it(program, loss, is_planned, mode, tmp_path):
    profile = profile_of(loss, mode)
    subject = static.plan(program, "cpu", [loss]) if is_planned else program
    static.dump(subject, tmp_path / "graph.json", profile=profile)
    data = json.loads((tmp_path / "graph.json").read_text())
    timed = [(node["group"], node.get("milliseconds")) for node in data["nodes"]]
    timed += [(group["id"], group.get("own_milliseconds")) for group in data["groups"]]
    times = {}
    for group, time in timed:
        if time:
            path = role_and_layer(data, group)[1]
            times[path] = times.get(path, 0) + time
    assert times == pytest.approx(profile.layers())
    static.dump(subject, tmp_path / "graph.dot", profile=profile)
    assert (tmp_path / "graph.dot").read_text().count('fillcolor="0.000 0.700 1"') >= 1


def test_a_profile_that_cannot_be_shown_is_refused(program, loss, tmp_path):
    profile, page = profile_of(loss), tmp_path / "graph.html"
    with pytest.raises(ValueError, match="another program"):
        static.dump(static.Program(), page, profile=profile)
    with pytest.raises(ValueError, match=r"\.txt dump cannot show a profile"):
        static.dump(program, tmp_path / "graph.txt", profile=profile)
    with pytest.raises(TypeError, match="but got dict"):
        static.dump(program, page, profile=profile.layers())
    with profiler.profiler("CPU") as empty:
        pass
    with pytest.raises(ValueError, match="no kernel ran"):
        static.dump(program, page, profile=empty)
    assert not page.exists()


def test_a_plan_shows_places_and_transforms_made_and_avoided(plan, tmp_path):
    data = as_data(plan, tmp_path)
    assert [node_titled(data, title)["place"] for title in ("x", "relu", "shape")] == ["cpu", "gpu:0", "cpu"]
    copy = node_titled(data, "copy cpu → gpu:0")
    assert (copy["kind"], copy["facts"]["size"], copy["facts"]["for"]) == (
        "transform",
        "32*x.0 B",
        "matmul.X",
    )
    assert edges(data)["shape", "fill_constant"] == "avoided"
    assert [each["bytes"] for each in data["transforms"]] == ["32*x.0", "16*x.0", "16*x.0"]
    assert data["memory"]["gpu:0"]["peak"] == str(plan.peak_bytes)


@pytest.mark.parametrize("is_planned", [False, True])
def test_owned_blocks_are_drawn_between_their_inputs_and_their_owner(program, is_planned, tmp_path):
    x, flag = static.data("x", [None], "float32"), static.data("flag", [], "bool")
    result = static.nn.cond(flag, lambda: oarlock.exp(x), lambda: x)
    data = as_data(static.plan(program, "cpu", [result]) if is_planned else program, tmp_path)
    assert groups_round(data, "exp")[int(is_planned)].startswith("true_block of cond")
    assert {("flag", "cond"), ("x", "exp"), ("exp", "cond"), ("x", "cond")} <= set(edges(data))


@needs_graphviz
def test_each_place_and_the_transforms_have_a_colour_of_their_own(plan, tmp_path):
    fills = {
        texts(box)[0]: box[0].get("fill") for box in drawn(plan, tmp_path).findall(".//{*}g[@class='node']")
    }
    assert fills["x"] == fills["shape"]
    assert fills["relu"] == fills["matmul"]
    assert len({fills["x"], fills["relu"], fills["copy cpu → gpu:0"]}) == 3


@needs_graphviz
@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_name_stays_text(program, name, tmp_path):
    result = oarlock.tanh(static.data(name, [None], "float32"))
    for subject in (program, static.plan(program, "gpu", [result])):
        picture = drawn(subject, tmp_path)
        assert {name, f"float32[{name}.0]"} <= set(texts(picture))
        assert {element.tag.split("}")[1] for element in picture.iter()} <= {
            "svg",
            "g",
            "path",
            "polygon",
            "text",
        }
        assert node_titled(as_data(subject, tmp_path), name)["kind"] == "feed"
        page = dumped(subject, tmp_path / "graph.html")
        assert (page.count("<script"), page.count("</script"), page.count("<b>")) == (2, 2, 0)


@needs_graphviz
def test_control_codes_are_spelled_out_and_long_names_are_cut(program, tmp_path):
    with static.name_scope('"<&amp;\\'):
        static.data("a\nb\0\ud800", [1], "float32") + static.data("long" * 10_000, [1], "float32")
    shown = texts(drawn(program, tmp_path))
    assert {"a\\nb\\x00\\ud800", '"<&amp;\\'} <= set(shown)
    assert max(map(len, shown)) < 100
    assert "\\ud800" in dumped(program, tmp_path / "program.txt")


@needs_graphviz
def test_an_empty_program_is_drawn(program, tmp_path):
    assert texts(drawn(program, tmp_path)) == ["program of 0 ops"]


@needs_graphviz
@pytest.mark.parametrize("seed", range(10))
def test_every_node_of_a_random_plan_is_drawn(seed, tmp_path):
    graph = random_graph(seed)
    plan = static.plan(graph.program, "gpu", graph.fetches)
    boxes = drawn(plan, tmp_path).findall(".//{*}g[@class='node']")
    assert {box.get("id") for box in boxes} == {node["id"] for node in as_data(plan, tmp_path)["nodes"]}


def test_a_deep_program_names_its_far_inputs_instead_of_drawing_their_edges(program, tmp_path):
    hidden = static.data("x", [None, 4], "float32")
    for layer in range(30):
        with static.name_scope(f"layer{layer}"):
            hidden = static.nn.fc(hidden, 4, activation="tanh")
    oarlock.optimizer.SGD(0.1).minimize(hidden.mean())
    plan = static.plan(program, "cpu")
    source = dumped(plan, tmp_path / "plan.dot")
    assert "↑ tanh_0.tmp_0" in source
    assert source.count(" -> ") < len(as_data(plan, tmp_path)["edges"])
    assert source.count('label="layer0"') > 1  # Its gradients have a cluster of their own.


@pytest.mark.usefixtures("without_graphviz")
def test_without_graphviz_a_picture_says_so_and_leaves_the_old_file(plan, tmp_path):
    path = tmp_path / "plan.svg"
    path.write_text("old")
    with pytest.raises(RuntimeError, match=r"need Graphviz.*dump to \.html, \.txt, \.json or \.dot"):
        static.dump(plan, path)
    assert path.read_text() == "old"
    assert dumped(plan, tmp_path / "plan.dot").startswith("digraph")
    assert dumped(plan, tmp_path / "plan.html").startswith("<!doctype html>")


@pytest.mark.skipif(os.name != "posix", reason="the stub for dot is a shell script")
@pytest.mark.usefixtures("without_graphviz")
def test_a_failure_of_graphviz_is_quoted(plan, tmp_path):
    (tmp_path / "dot").write_text("#!/bin/sh\necho no room >&2\nexit 3\n")
    (tmp_path / "dot").chmod(0o755)
    with pytest.raises(RuntimeError, match=r"status 3.*no room"):
        static.dump(plan, tmp_path / "plan.svg")


def test_a_failed_write_leaves_the_old_file_and_no_other(plan, tmp_path, monkeypatch):
    def fill_the_disk(draft, contents):
        draft.write_text("half")
        raise OSError(28, "No space left on device")

    path = tmp_path / "plan.json"
    path.write_text("old")
    monkeypatch.setattr(type(path), "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left.*plan\.json"):
        static.dump(plan, path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_bad_arguments_are_explained(program, tmp_path):
    with pytest.raises(ValueError, match=r"must end in one of \.txt, \.json, \.dot, \.svg, \.html"):
        static.dump(program, tmp_path / "graph.png")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        static.dump(program, str(tmp_path / "missing" / "graph.txt"))
    with pytest.raises(TypeError, match=r"takes a Program, or a plan from static\.plan, but got Block"):
        static.dump(program.global_block(), tmp_path / "graph.txt")


@needs_graphviz
def test_a_notebook_shows_programs_and_plans_as_pictures_and_variables_as_text(program, plan):
    for subject in (program, plan):
        bundle = subject._repr_mimebundle_(include=None, exclude=None)
        assert "relu" in texts(ElementTree.fromstring(bundle["image/svg+xml"]))
    x = program.global_block().var("x")
    assert repr(x) == "x: float32[x.0, 8]"
    assert not hasattr(x, "_repr_mimebundle_")


@pytest.mark.usefixtures("without_graphviz")
def test_a_notebook_without_graphviz_shows_text(program, plan):
    for subject in (program, plan):
        assert subject._repr_mimebundle_() == {"text/plain": str(subject)}
