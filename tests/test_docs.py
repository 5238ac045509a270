"""The manual stays true: its settings exist, its links lead somewhere, its examples run."""

import re
import shlex
from pathlib import Path

import pytest

from myelin.common.settings import walk
from myelin.scripts.cli import COMMANDS
from myelin.trainer.config import Config
from myelin.trainer.settings.compose import compose
from tests.support import settings_table
from tests.support.ranks import ROOT, myelin

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SETTINGS = [key for key, _, _ in walk(Config())]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_blocks(page):
    return re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = "".join(code_blocks(page)).replace("\\\n", " ").splitlines()
    wanted = (line.removeprefix("$ ") for line in lines)
    starts = re.compile(r"myelin |torchrun |python train.py")
    return [shlex.split(line, comments=True) for line in wanted if starts.match(line)]


def test_the_table_of_settings_is_current():
    assert settings_table.PAGE.read_text() == settings_table.current_page()


@each_page
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@each_page
def test_the_settings_that_it_names_exist(page):
    sections = "|".join({key.partition(".")[0] for key in SETTINGS if "." in key})
    text = page.read_text()
    if page.name == "migrating.md":  # its other columns are other programs' keys
        text = re.sub(r"^(\|[^|]*\|).*", r"\1", text, flags=re.M)
    for name in re.findall(rf"`((?:{sections})\.[a-z_.0-9]+)[`=]", text):
        is_a_file = name.endswith((".py", ".json", ".log", ".md", ".sh", ".yaml", ".safetensors"))
        assert is_a_file or any(f"{name}.".startswith(f"{key}.") for key in SETTINGS), name


@each_page
def test_its_commands_are_valid(page):
    for words in commands(page):
        assert words[0] != "myelin" or words[1] in COMMANDS
        overrides = [word for word in words if re.match(r"[a-z_.0-9]+=", word)]
        if not {"--config-dir", "--multirun"} & set(words):
            compose(overrides)


@pytest.mark.slow
def test_the_examples_of_own_recipes_and_sweeps_run():
    page = ROOT / "docs/recipes.md"
    (recipe,) = (block for block in code_blocks(page) if block.startswith("# mine/"))
    file = Path(recipe.splitlines()[0].removeprefix("# "))
    file.parent.mkdir(parents=True)
    file.write_text(recipe)
    for words in commands(page):
        myelin(*words[1:])
    assert len(list(Path("outputs").glob("*/checkpoints/step-20"))) == 3
