import shutil

import pytest

from tests.support.runs import train


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """A finished run with checkpoints of steps 4, 8 and 12. Read it only."""
    folder = tmp_path_factory.mktemp("uninterrupted") / "run"
    train(folder)
    return folder


@pytest.fixture
def run(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted, tmp_path / "a copy é")
