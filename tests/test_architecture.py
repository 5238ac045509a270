"""Imports run one way, and only backends ask which device they are on."""

import ast
import re
import tomllib
from importlib.util import resolve_name

import pytest

from tests.support.ranks import ROOT

MAY_IMPORT = {
    "common": set(),
    "data": {"common"},
    "models": {"common"},
    "parallel": {"common", "models"},
    "trainer": {"common", "data", "models", "parallel"},
    "scripts": {"common", "data", "models", "parallel", "trainer"},
}


def sources(package):
    return sorted((ROOT / package).rglob("*.py"))


def package_of(file):
    return ".".join(["myelin", *file.parent.relative_to(ROOT).parts])


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package_of(file))
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("myelin."))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    for file in sources(package):
        assert set(imported_packages(file)) <= MAY_IMPORT[package] | {package}, file


@pytest.mark.parametrize("package", ["common", "data", "models", "parallel"])
def test_only_backends_know_the_device(package):
    asks = re.compile(r"torch\.(cuda|neuron)\b|\.is_cuda|device\.type ==")
    assert [file for file in sources(package) if asks.search(file.read_text())] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    files = [file for package in MAY_IMPORT for file in sources(package)]
    assert set(listed) == {package_of(file) for file in [*files, *ROOT.glob("recipes/**/*.yaml")]}
