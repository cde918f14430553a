"""The manual's examples run, its links lead somewhere, and its generated tables are up to date."""

import builtins
import contextlib
import re
import runpy

import pytest

import oarlock
from oarlock import static
from support import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in TEXTS.items()}
# Ops can be defined only once in a process, and test_custom_ops.py runs that page.
del EXAMPLES["custom-ops.md"]
# What a page's variables must hold at its end.
OUTCOMES = {
    "README.md": "value < 0.1",
    "api.md": "value > 0 and gradient.shape == (8, 16)",
    "data.md": "value < 0.3",
    "fluid.md": "value[0] < 1e-3",
    "gpu.md": "np.isclose(np.array(result), 32 * np.tanh(1))",
    "mixed-precision.md": "value < 0.5 and scale >= 1",
    "models.md": "scores.shape == (1, 10) and np.allclose(scores, results[0])",
    "onnxruntime.md": "scores.shape == (1, 10)",
    "saving.md": "predicted.shape == (2, 1)",
}


def save_the_readers_models():
    """The files that the pages on models take for granted."""
    with static.program_guard(static.Program(), startup := static.Program()):
        image = static.data("image", [None, 3, 32, 32])
        scores = static.nn.fc(image + 1, 10)
        static.Executor().run(startup)
        static.save_inference_model("out/model", [image], [scores], static.Executor())
        oarlock.onnx.export("model.onnx", [image], [scores])


@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    """An example that begins with `import` begins a new script."""
    if page == "gpu.md" and not oarlock.is_compiled_with_cuda():
        pytest.skip("needs an NVIDIA GPU and CuPy")
    monkeypatch.chdir(tmp_path)
    if page in ("models.md", "onnxruntime.md"):
        save_the_readers_models()
    with contextlib.ExitStack() as script:
        for example in EXAMPLES[page]:
            if example.startswith("import "):
                names = {"__name__": "example"}
                script.enter_context(static.program_guard(static.Program(), static.Program()))
                script.enter_context(oarlock.utils.unique_name.guard())
            error = re.search(r"# raises (\w+)$", example)
            with pytest.raises(getattr(builtins, error[1])) if error else contextlib.nullcontext():
                exec(compile(example, page, "exec"), names)
    if page in OUTCOMES:
        assert eval(OUTCOMES[page], names)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", TEXTS[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", TEXTS[target.name].lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    paths = [path.relative_to(ROOT).as_posix() for path in PAGES.values()]
    assert [path for path in paths if f"({path})" not in TEXTS["README.md"]] == ["README.md"]


def test_the_tables_of_names_are_up_to_date():
    pages = runpy.run_path(str(ROOT / "docs" / "generate.py"))["fresh_pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert len(pages) == 2
    assert not stale, "run python docs/generate.py"
