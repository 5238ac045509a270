import logging

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Empty for each test, since the same text in another test would be found in it."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MYELIN_CACHE", str(folder))
    monkeypatch.setattr(logging.getLogger("myelin"), "propagate", True)
    return folder
