"""The manual against the code."""

import re
from pathlib import Path

import pytest
import yaml

from safetrain.cli import main
from safetrain.config import Settings
from safetrain.launch.recipe_file import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_table_is_the_config_types(tmp_path):
    text = (ROOT / "docs/configuration.md").read_text()
    rows = {
        key: yaml.safe_load(value) for key, value in re.findall(r"^\| `(\w+\.\w+)` \| `(.+?)` \|", text, re.MULTILINE)
    }
    defaults = Settings().model_dump(mode="json")
    assert rows == {f"{section}.{key}": value for section, values in defaults.items() for key, value in values.items()}
    (tmp_path / "recipe.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    assert load_recipe(tmp_path / "recipe.yaml", [f"script={__file__}"]).flag("encoder-dim") == "192,256"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_named_tests_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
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
    assert ["__main__", *rooms, "resources"] == layers
