"""The docs' examples and the notebooks run, and the reference is current."""

import json
import re
import runpy
from importlib import import_module
from pathlib import Path

import matplotlib as mpl
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parent.parent
PAGES = {x.name: x for x in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NOTEBOOKS = {x.name: x for x in sorted(ROOT.glob("notebooks/*.ipynb"))}
SMALL = {"EPOCHS": 1, "DRAWS": 5000, "STEPS": 5, "SEEDS": 2}
SMALL |= {"WIDTHS": [8], "LONG": 2, "SHORT": 1}


def marked(notebook):
    """Convolutions need tuned code. The other notebooks compile sooner without."""
    convolves = b"small_cnn" in NOTEBOOKS[notebook].read_bytes()
    return pytest.param(notebook, marks=[pytest.mark.optimized] * convolves)


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"))


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mpl.use("agg")
    yield {}
    pyplot.close("all")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, names):
    for example in examples(page):
        exec(example, names)
    assert "rj" in names


@pytest.mark.parametrize("notebook", [marked(x) for x in NOTEBOOKS])
def test_notebooks_run_at_a_small_size(notebook, names):
    cells = json.loads(NOTEBOOKS[notebook].read_bytes())["cells"]
    data, sizes, *rest = ("".join(x["source"]) for x in cells if x["cell_type"] == "code")
    exec(f"{data}\n{sizes}", names)
    names |= SMALL
    for source in rest:
        exec(source, names)
    assert pyplot.get_fignums()


def test_the_reference_is_current_and_has_every_public_name():
    builder = runpy.run_path(str(ROOT / "docs/build_api.py"))
    text = PAGES["api.md"].read_text(encoding="utf-8")
    assert text == builder["reference"](), "Run python docs/build_api.py"
    for module in builder["MODULES"]:
        for name in import_module(module).__all__:
            assert f"### `{module.replace('ratejax', 'rj')}.{name}`" in text


def test_the_results_are_those_of_the_records():
    text = PAGES["results.md"].read_text(encoding="utf-8")
    tables = runpy.run_path(str(ROOT / "benchmarks/result_tables.py"))["TABLES"]
    assert [table in text for table in tables] == [True] * 4


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[page].read_text(encoding="utf-8"))
    assert [x for x in targets if not (PAGES[page].parent / x).exists()] == []
