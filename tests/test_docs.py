"""The manual against the code."""

import ast
import re
from pathlib import Path

import pytest

from safetrain.cli import main
from safetrain.launch.recipe_file import load_recipe
from safetrain.records import events
from tests import reference

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [ast.parse(path.read_text()) for path in (ROOT / "safetrain").rglob("*.py")]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_not_stale():
    assert reference.PAGE.read_text() == reference.render(), "run `make reference`"


def test_the_table_of_event_kinds_has_those_that_the_source_records():
    recorded = set()
    for node in (node for tree in SOURCES for node in ast.walk(tree)):
        if isinstance(node, ast.Call) and re.search(r"reporter\.report$|\._report$|\._record$", ast.unparse(node.func)):
            recorded |= {arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant) and arg.value}
    chosen_in_a_variable = {"skip", "salvage", "reload", "scan_skip"}
    assert recorded | chosen_in_a_variable == set(events.KINDS)


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    """Each piece between two `...` must be in a string that is not a docstring."""
    nodes = [node for tree in SOURCES for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    ours = (ROOT / "docs/troubleshooting.md").read_text().split("\n## ")[1]
    quoted = re.findall(r"`(.+?)`", "".join(re.findall(r"^\| (`.+?) \|", ours, re.MULTILINE)))
    assert ours.startswith("Messages from safetrain") and quoted
    assert not [piece for message in quoted for piece in message.split(" ... ") if piece not in strings]


def test_the_example_recipe_loads(tmp_path):
    text = (ROOT / "docs/getting-started.md").read_text()
    (tmp_path / "recipe.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    assert load_recipe(tmp_path / "recipe.yaml", [f"script={__file__}"]).flag("encoder-dim") == "192,256"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_named_tests_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        assert (page.parent / target).exists(), target
        assert not anchor or anchor in anchors(page.parent / target if target else page), f"{target}#{anchor}"
    for name, words in re.findall(
        r"^safetrain (\w+)([^#\n]*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE
    ):
        assert main.get_command(None, name).make_context(name, words.split())
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert not [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests]


def test_the_table_of_packages_has_the_order_that_lint_holds():
    table = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("##")[0]
    rooms = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`.+?) \|", table, re.MULTILINE)))
    layers = re.findall(r'"(\w+)"', (ROOT / "pyproject.toml").read_text().split("layers = [")[1].split("]")[0])
    assert ["__main__", *rooms, "errors", "text"] == [name for name in layers if name != "resources"]
