import os
from unittest import mock

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Token stores that tests make stay out of the user's cache."""
    os.environ["MYELIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def private_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def private_environment():
    """Choosing a backend sets variables, which later tests must not inherit."""
    with mock.patch.dict(os.environ):
        yield
