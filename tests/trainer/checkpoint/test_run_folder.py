import shutil
from pathlib import Path

import pytest

from myelin.common.errors import UserError
from myelin.trainer.config import TrainConfig
from myelin.trainer.control.run_folder import check_run_folder, open_run_folder
from myelin.trainer.control.status import read_status
from myelin.trainer.settings.compose import compose
from myelin.trainer.world import World
from tests.support.runs import TWELVE_STEPS, contents, status, train


def settings(folder, *overrides):
    return compose([*TWELVE_STEPS, f"run.dir={folder}", *overrides])


def test_other_settings_are_named_and_only_the_batch_script_is_told(run):
    before, copy = contents(run), Path("job.json").resolve()
    other = ["seed=1", "model.config.hidden_size=64", "log.every=5"]
    output = train(run, *other, code=2, env={"MYELIN_STATUS_FILE": copy})
    assert "model.config.hidden_size was 32, and is now 64; seed was 0, and is now 1." in output
    assert contents(run) == before
    assert read_status(copy)["state"] == "mistake"


@pytest.mark.parametrize("other", ["optimizer.lr=1", "train.steps=20"])
def test_metrics_without_checkpoints_are_guarded_too(run, other):
    shutil.rmtree(run / "checkpoints")
    (run / "status.json").write_text('{"format": 1, "state": "finished", "saved_step": 0}')
    check_run_folder(settings(run))
    with pytest.raises(UserError, match=other.partition("=")[0]):
        check_run_folder(settings(run, other))


@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.jsonl", "model.json", "status.json", "stop", "tokenizer"]
)
@pytest.mark.parametrize("content", ["mine: 1\n", "- a list\n", "{ not yaml", "[1]"])
def test_someone_elses_files_are_not_replaced(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match="not a Myelin run's"):
        check_run_folder(settings(tmp_path))


def test_a_newer_run_folder_is_refused(tmp_path):
    (tmp_path / "status.json").write_text('{"format": 2, "state": "stopped"}')
    with pytest.raises(UserError, match="from a newer Myelin"):
        check_run_folder(settings(tmp_path))


def test_a_second_live_job_is_refused():
    with open_run_folder(settings("run"), World()):
        assert "is in use by a live job (process " in train("run", code=2)
        assert status("run")["state"] == "running"
    with open_run_folder(settings("run"), World()):
        pass


def test_a_file_is_no_run_folder():
    Path("run").touch()
    with pytest.raises(UserError, match="run cannot be written"):  # noqa: SIM117
        with open_run_folder(settings("run"), World()):
            pass


@pytest.mark.parametrize(
    ("skip", "stop_at", "done", "left"),
    [
        (None, None, 7, [8, 9]),
        ("2-3, 6", None, 0, [1, 4, 5, 7, 8, 9]),
        ("4-6,1-5,5", None, 0, [7, 8, 9]),
        ("2-3,7", 7, 2, [4, 5, 6]),
        ("2", 5, 6, []),
    ],
)
def test_steps_left(skip, stop_at, done, left):
    runs = TrainConfig(steps=9, skip=skip, stop_at=stop_at).steps_after(done)
    assert [step for steps in runs for step in steps] == left


@pytest.mark.parametrize("skip", ["5-2", "0-3", "1..3", "4,", "-1", "3-9"])
def test_a_skip_that_makes_no_sense_is_refused(skip):
    with pytest.raises(UserError, match=r"train\.skip="):
        TrainConfig(steps=9, skip=skip).check_skip()
