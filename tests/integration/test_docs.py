"""Every Python block of the README and the docs runs. The blocks of one page share a namespace."""

import re
from pathlib import Path

import pytest

from mxgen.spec import find_specs
from mxgen.spec.keys import KEYS
from tests.support.tiny_models import save_byte_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    """Each block, after as many blank lines as stand before it, so that errors give the page's own line."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(rf"^( *)```{language}\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, match.start(2)) + re.sub(rf"(?m)^{match[1]}", "", match[2])


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page, "python"))], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    (tmp_path / "specs").symlink_to(ROOT / "specs")
    if any(MODEL in block for block in blocks(page, "python")):  # a folder of that name comes before the hub
        save_byte_model(tmp_path / MODEL)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page, "yaml"))], ids=lambda page: page.name)
def test_yaml_blocks_are_specs(page, tmp_path):
    for block in blocks(page, "yaml"):
        (tmp_path / "block.yaml").write_text(block, encoding="utf-8")
        assert find_specs([str(tmp_path)])[1] == []


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_key_and_variable_is_documented():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("mxgen/**/*.py"))
    page = (ROOT / "docs/spec.md").read_text(encoding="utf-8")
    names = {*KEYS, *re.findall(r'"(MXGEN_\w+)"', source)}
    assert {name for name in names if f"`{name}`" not in page} == set()
