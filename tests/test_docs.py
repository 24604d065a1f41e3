"""The examples and the manual's code run as they are written."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

import jaxgcl as gcl

ROOT = Path(__file__).parent.parent
PAGES = [p for p in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in p.read_text()]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_lowers_its_loss(path, capsys):
    if "nnx" in path.name:  # NNX uses private parts of JAX, and can lag behind its releases.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    runpy.run_path(str(path))
    if path.name == "compare_methods.py":  # The new method must beat its own step 0 on each graph.
        out = capsys.readouterr().out
        rows = [re.findall(r"([\d.]+) ±", row) for row in re.findall(r"\| (?:mine|GCA).*", out)]
        assert len(rows) == 4 and all(
            float(a) > float(b) for a, b in zip(rows[0], rows[2], strict=True)
        )
        assert len(rows) == 4 and len(path.read_text().splitlines()) < 60
        return
    assert path.name != "seeds_and_splits.py" or len(path.read_text().splitlines()) < 40
    pairs = re.findall(r"loss went from ([\d.]+\d) to ([\d.]+\d)", capsys.readouterr().out)
    assert pairs and all(float(after) < float(before) for before, after in pairs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_a_page_runs_without_warnings(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gcl.hop, "steps", 5)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), {})
