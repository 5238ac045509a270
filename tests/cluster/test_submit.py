"""The batch script and the frozen code, with no Slurm."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from myelin.common.errors import UserError
from myelin.scripts.cluster import freeze
from myelin.scripts.cluster.script import preparing_script, training_script
from myelin.trainer.settings.compose import compose, load
from tests.support.ranks import ROOT, myelin

HOSTILE = [
    "two words",
    'it\'s "quoted"',
    "$(touch ran) `touch ran` $HOME",
    "a\nSETTINGS\ntouch ran\n",
    "back\\slash; touch ran",
    "café {settings} 100%",
]
TOO_WIDE = ["model.config.hidden_size=8192", "model.config.intermediate_size=65536"]


def script(*overrides):
    return training_script(compose(["cluster.instance=cpu", *overrides]), Path.cwd())


@pytest.mark.parametrize("text", HOSTILE)
def test_text_reaches_the_job_as_typed_and_never_runs(text, monkeypatch):
    folder = Path(text).absolute()
    folder.mkdir()
    recorder = folder / "python"
    recorder.write_text("#!/bin/sh\ncat >received.yaml\n")
    recorder.chmod(0o755)
    config = compose([f"data.path={text}", f"run.dir={text}"])
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "executable", str(recorder))
        patch.setenv("MYELIN_CACHE", str(folder))
        Path("../job.sh").write_text(training_script(config, folder))
    subprocess.run(["bash", "job.sh"], check=True)
    assert load(folder / "received.yaml") == config
    assert list(Path().rglob("ran")) == []


def test_a_node_that_cannot_see_the_code_says_so():
    text = training_script(compose([]), Path("elsewhere"))
    done = subprocess.run(["bash"], input=text, capture_output=True, text=True)
    assert done.returncode == 2
    assert "shared file system" in done.stderr


def test_the_cluster_settings_become_directives():
    config = compose(
        [
            "cluster.nodes=4",
            "cluster.partition=trn2",
            "cluster.account=lab",
            "cluster.time=1-12:00:00",
            "cluster.sbatch=--qos=high --comment='two words'",
            "cluster.prepare_partition=cpu",
            "cluster.prepare_nodes=8",
        ]
    )

    def directives(write):
        lines = write(config, Path()).splitlines()
        return {line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")}

    assert directives(training_script) >= {
        *("--nodes=4", "--partition=trn2", "--account=lab", "--time=1-12:00:00"),
        *("--signal=B:USR1@300", "--requeue", "--qos=high", "'--comment=two words'"),
    }
    assert directives(preparing_script) >= {"--array=0-7", "--partition=cpu", "--account=lab"}
    assert "--qos=high" not in directives(preparing_script)


@pytest.mark.parametrize(
    ("instance", "nodes", "expected"),
    [
        ("trn2.48xlarge", 4, {"FI_PROVIDER", "FI_EFA_USE_DEVICE_RDMA", "FI_EFA_FORK_SAFE"}),
        ("trn2.3xlarge", 1, set()),
        ("p5.48xlarge", 2, {"FI_PROVIDER", "FI_EFA_USE_HUGE_PAGE", "NCCL_NET"}),
        ("p5.48xlarge", 1, set()),
        ("cpu", 2, set()),
    ],
)
def test_efa_is_required_where_it_is_expected(instance, nodes, expected):
    lines = script(f"cluster.instance={instance}", f"cluster.nodes={nodes}").splitlines()
    names = {line[7:].partition("=")[0] for line in lines if line.startswith("export ")}
    assert {name for name in names if name.startswith(("FI_", "NCCL_"))} == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.time=12h", "not clear"),
        ("cluster.time=43200", "quote it"),
        ("cluster.time=5", "is 300 s"),
        ("cluster.time=4:30", "is 270 s"),
        ("cluster.time=0-0:02", "is 120 s"),
        ("cluster.time=0:01:05", "is 65 s"),
        ("cluster.sbatch=--nodes=3", "Use cluster.nodes"),
        ("cluster.sbatch=-N 3", "--name=value"),
        ("cluster.sbatch=--comment='open", "cannot be split"),
        ("cluster.partition=a\ntouch ran", "control character"),
    ],
)
def test_bad_cluster_settings_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        script(override)


def test_a_dry_run_names_the_device_and_leaves_no_run_folder():
    words = ["recipe=llama8b", "cluster.instance=trn2.48xlarge", "cluster.nodes=4"]
    output = myelin("submit", "--dry-run", "--skip-plan", *words).output
    assert output.startswith("#!/bin/bash\n")
    assert "\ndevice: neuron\n" in output
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "cluster.instance is not set"),
        (["cluster.instance=p5.48xlarge", "device=neuron"], "trains on cuda"),
        (
            ["cluster.instance=trn2.3xlarge", "compile=false", *TOO_WIDE],
            "Nothing was submitted",
        ),
        (["cluster.instance=cpu", "data=synthetic", "--skip-plan"], "sbatch was not found"),
    ],
)
def test_what_cannot_run_is_not_submitted(words, message):
    finished = myelin("submit", *words, check=False, env={"PATH": Path.cwd()})
    assert finished.code == 2
    assert message in finished.output.splitlines()[-1]


def test_the_frozen_code_is_what_runs_and_edits_do_not_reach_it(monkeypatch):
    for package in freeze.PACKAGES:
        shutil.copytree(ROOT / package, f"checkout/{package}")
    monkeypatch.setattr(freeze, "INSTALLED", Path("checkout"))
    Path("checkout/data/corpus.jsonl").touch()
    edited = Path("checkout/common/errors.py")
    edited.write_text("VERSION = 1")
    first = Path("frozen")
    freeze.freeze_code(first, "auto")
    edited.write_text("VERSION = 2")

    probe = "from myelin.common.errors import VERSION; print(VERSION)"
    assert (
        subprocess.check_output([sys.executable, "-c", probe], env={"PYTHONPATH": first}) == b"1\n"
    )
    assert list(first.rglob("*.jsonl")) == []


def test_every_package_is_frozen():
    mapped = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert sorted(freeze.PACKAGES) == sorted(mapped["package-dir"].values())
