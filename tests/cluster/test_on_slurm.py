"""Whole jobs on a real Slurm. Each test has a cluster of its own."""

import re
from pathlib import Path

import pytest

from tests.cluster.slurm import Job, local_slurm
from tests.support.ranks import ROOT, myelin
from tests.support.runs import assert_identical, losses, saved_steps, state, status
from tests.support.steps import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

# Takes a second a step while the file `slow` exists, so a test decides how far a run gets.
PACED_MODEL = """
import os, time, torch

class Paced(torch.nn.Sequential):
    def __init__(self, vocab_size, **_):
        super().__init__(torch.nn.Embedding(vocab_size, 8), torch.nn.Linear(8, vocab_size))

    def forward(self, ids):
        assert not os.path.exists("crash"), "the model broke"
        time.sleep(os.path.exists("slow"))
        return super().forward(ids)
"""
STEPS = 300
PACED = [
    *SMALL,
    "model.implementation=paced.py:Paced",
    f"train.steps={STEPS}",
    "checkpoint.every=5",
    "log.every=1",
]
RUN = Path("run")


@pytest.fixture
def slurm():
    Path("paced.py").write_text(PACED_MODEL)
    Path("slow").touch()
    with local_slurm(4) as cluster:
        yield cluster
    for log in sorted(Path().rglob("logs/**/*.log")):  # shown if the test fails
        print(f"--- {log}", *log.read_text().splitlines()[-40:], sep="\n")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    (folder / "paced.py").write_text(PACED_MODEL.replace('"slow"', '""'))
    model = f"model.implementation={folder}/paced.py:Paced"
    myelin("train", *PACED, model, "device=cpu", f"run.dir={folder}/run", ranks=2)
    return state(folder / "run")


def submit_paced(slurm, *overrides):
    return slurm.submit("--skip-plan", *PACED, "run.dir=run", *overrides)[0]


def log_of(job, folder=RUN):
    return (folder / f"logs/job-{job.id}.log").read_text()


def wait_for_a_checkpoint(job):
    before = max(saved_steps(RUN), default=0)
    job.until(lambda: max(saved_steps(RUN), default=0) > before)


def test_two_nodes_and_then_one_give_the_losses_of_one_process(slurm):
    folder = Path("""a "run" it's $(touch ran) `touch ran` #1 100%j""")
    corpus = Path("$HOME; touch ran.txt")
    corpus.write_text((ROOT / "LICENSE").read_text())
    text = [word for word in SMALL if not word.startswith(("data=", "model.config.vocab_size"))]
    run = [*text, f"data.path={corpus}", "train.steps=8", "log.every=1", "eval.every=0"]
    layout = ["cluster.nodes=2", "cluster.ranks_per_node=2", "parallel.tp=2"]

    job, output = slurm.submit(
        *run, *layout, "cluster.prepare_nodes=2", f"run.dir={folder}", "train.stop_at=4"
    )
    assert "to tokenize the data" in output
    assert job.end() == ("COMPLETED", 0)
    assert "FSDP 2 x TP 2" in log_of(job, folder)
    assert {log.stem for log in folder.glob(f"logs/job-{job.id}/*.log")} == {"node1", "node2"}
    assert saved_steps(folder) == [4]

    job, output = slurm.submit("--skip-plan", *run, f"run.dir={folder}")
    assert "to tokenize the data" not in output
    assert job.end() == ("COMPLETED", 0)
    assert "resuming after step 4" in log_of(job, folder)

    myelin("train", *run, "device=cpu", "run.dir=alone")
    assert len(losses("alone")) == 8
    assert dict(losses(folder)) == pytest.approx(dict(losses("alone")), rel=1e-5)
    assert set(Path().glob("ran*")) == set()


def test_a_job_warned_of_its_time_limit_ends_with_the_same_weights(slurm, uninterrupted):
    job = submit_paced(slurm, "cluster.nodes=2", "cluster.time=60", "cluster.notice=1800")
    Path("paced.py").write_text("raise SystemExit('an edit reached the job')")
    wait_for_a_checkpoint(job)
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=20")  # the warning is now due
    job.until(lambda: job["Restarts"] == "1")
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    stopped = status(RUN)
    assert (stopped["state"], stopped["saved_step"]) == ("stopped", stopped["step"])

    Path("slow").unlink()
    assert job.end() == ("COMPLETED", 1)
    assert_identical(state(RUN), uninterrupted)
    assert [step for step, _ in losses(RUN)] == list(range(1, STEPS + 1))


def test_a_job_whose_node_is_killed_ends_on_a_spare_with_the_same_weights(slurm, uninterrupted):
    job = submit_paced(slurm, "cluster.nodes=2")
    wait_for_a_checkpoint(job)
    assert job["NodeList"] == "node[1-2]"
    slurm.crash("node2")
    Path("slow").unlink()
    assert job.end() == ("COMPLETED", 1)
    assert "node2" not in slurm.run("scontrol", "show", "hostnames", job["NodeList"]).stdout
    assert_identical(state(RUN), uninterrupted)


def test_a_preempted_job_resumes_and_a_cancelled_one_stays_cancelled(slurm):
    """Through plain sbatch, with the script that --dry-run prints."""
    comment = """it's a "b\\c" # $d"""
    options = ["cluster.sbatch=--comment='it'\\''s a \"b\\c\" # $d'", "checkpoint.every=1000"]
    words = ["--dry-run", "--skip-plan", *PACED, "cluster.instance=cpu", "run.dir=run", *options]
    script = slurm.myelin("submit", *words).stdout
    job = Job(slurm, slurm.run("sbatch", "--parsable", stdin=script).stdout.strip())
    assert slurm.run("squeue", "--noheader", "--format=%k").stdout.strip() == comment

    job.until(lambda: losses(RUN))
    slurm.run("sbatch", "--partition=urgent", "--nodes=4", "--exclusive", "--wrap=true")
    job.until(lambda: job["Restarts"] == "1" and job["JobState"] == "PENDING")
    preempted_at = status(RUN)["step"]
    assert saved_steps(RUN) == [preempted_at]

    job.until(lambda: len(losses(RUN)) > preempted_at)
    slurm.run("scancel", job.id)
    assert job.end() == ("CANCELLED", 1)
    assert saved_steps(RUN) == [preempted_at, status(RUN)["step"]]
    assert "already ended" in Path(f"slurm-{job.id}.out").read_text().splitlines()[-1]


def test_a_wrong_setting_fails_once_with_its_cause_last(slurm):
    job, _ = slurm.submit("--skip-plan", *SMALL, "run.dir=run", "cluster.nodes=2", "parallel.tp=3")
    assert job.end() == ("FAILED", 0)
    log = log_of(job)
    assert re.match(r"myelin: error: .*parallel\.tp", log.splitlines()[-1])
    assert log.count("myelin: error:") == 1
    assert "Traceback" not in log


def test_a_faulty_node_is_left_out_and_restarts_are_bounded(slurm):
    """node1 cannot write to the compile cache, and on the next node the model crashes."""
    cache = slurm.run("printenv", "MYELIN_CACHE").stdout.strip()
    slurm.run("mount", "--bind", "-o", "ro", cache, cache, host="node1")
    slurm.run("scontrol", "update", "NodeName=node[2-4]", "Weight=2")
    Path("crash").touch()
    job = submit_paced(slurm, "cluster.nodes=2", "cluster.restarts=1")
    assert job.end() == ("FAILED", 1)
    assert job["ExcNodeList"] == "node1"
    log = log_of(job)
    assert "did not pass node1" in log
    assert re.match(r"myelin: error: Giving up.*the model broke", log.splitlines()[-1])
