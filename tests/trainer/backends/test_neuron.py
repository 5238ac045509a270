"""Starting on Trainium: what is refused, and the order of what is not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from myelin.common.errors import UserError
from myelin.trainer.backends.choice import choose_backend
from myelin.trainer.backends.neuron import Neuron
from myelin.trainer.reporting.records import read_metrics
from myelin.trainer.world import World
from tests.support.ranks import ROOT, STANDIN, free_port, launch, myelin, run_ranks
from tests.support.steps import SMALL


def install(folder, version, entry_point=None):
    record = folder / f"torch_neuronx-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: torch-neuronx\nVersion: {version}\n")
    if entry_point:
        (record / "entry_points.txt").write_text(f"[torch.backends]\ntorch_neuronx = {entry_point}")


def with_path(folder, **variables):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, **variables}


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, "needs torch-neuronx, which is missing.*pip install"),
        ("1.0", "1.0 is PyPI's empty placeholder.*Uninstall it.*pip install"),
        ("1.13.1.1.16.0", "is the XLA-based product.*Uninstall it.*pip install"),
        ("2.9.0.2.11.19912+e48cd891", "is the XLA-based product.*Uninstall it.*pip install"),
        ("2.13.3.0.0", "did not load.*TORCH_DEVICE_BACKEND_AUTOLOAD"),
    ],
)
def test_the_wrong_package_is_named(tmp_path, monkeypatch, version, message):
    if version:
        install(tmp_path, version)
        monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=message):
        Neuron()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"STANDIN_TARGET": "trn1"}, "a Trn1 or Inf2 device, and native PyTorch runs on Trn2"),
        ({"STANDIN_DEVICES": 0}, "no Neuron device is visible"),
        ({"TORCH_NEURONX_COMPILE_ONLY": 1}, "the device computes nothing"),
    ],
)
def test_an_unusable_device_is_refused_and_nothing_falls_back(env, message):
    finished = myelin("train", *SMALL, "device=neuron", standin=True, env=env, check=False)
    assert finished.code == 2 and message in finished.output
    assert "Traceback" not in finished.output and "loss" not in finished.output


def _auto_on_a_node_with_only_the_driver():
    from myelin.trainer.backends import choice

    choice._DRIVER = Path.cwd()
    with pytest.raises(UserError, match="torch-neuronx, which is missing"):
        choose_backend("auto")


def test_hardware_without_its_software_does_not_train_on_the_cpu():
    run_ranks(1, _auto_on_a_node_with_only_the_driver)


def _start(touch_the_device_first):
    import torch

    backend = choose_backend("auto")
    if touch_the_device_first:
        torch.zeros(1, device="neuron")
    backend.start(World.from_environment())
    return torch.distributed.get_backend(), backend.memory_bytes(World()) / 2**30


def test_the_group_comes_before_the_runtime():
    split_cores = {"NEURON_LOGICAL_NC_CONFIG": 1}
    started = run_ranks(2, _start, False, standin=True, env=split_cores)
    assert started == [("neuron:neuron,cpu:gloo", 12)] * 2
    assert "the runtime started before the group" in launch(2, _start, True, standin=True).output


def test_variables_are_set_before_torch_is_imported_and_the_users_win():
    program = (
        "import sys; from myelin.trainer import launch;"
        "from myelin.trainer.settings import compose;"
        "launch.choose_backend(compose.compose([]).device);"
        "from torch_neuronx import ENVIRONMENT_AT_IMPORT as seen;"
        "print(*(seen[name] for name in sys.argv[1:]))"
    )
    names = ["NEURON_RT_EXEC_TIMEOUT", "TORCH_NEURONX_METRICS_ENABLED"]
    env = with_path(STANDIN, MYELIN_CACHE="/fsx/cache", NEURON_RT_EXEC_TIMEOUT="77")
    command = [sys.executable, "-c", program, *names, "TORCH_NEURONX_NEFF_CACHE_DIR"]
    assert subprocess.check_output(command, env=env, text=True) == "77 1 /fsx/cache/neff\n"


@pytest.mark.slow
def test_a_package_that_fails_to_load_gets_one_message(tmp_path):
    install(tmp_path, "2.14.3.0.0", "broken:load")
    (tmp_path / "broken.py").write_text("raise ImportError('libnrt.so.1 is not there')")
    command = [sys.executable, ROOT / "train.py", *SMALL]
    done = subprocess.run(command, env=with_path(tmp_path), capture_output=True, text=True)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert "failed to load: libnrt.so.1 is not there" in done.stderr


@pytest.mark.slow
def test_bare_torchrun_uses_every_device_and_learns_what_the_cpu_does():
    words = [*SMALL, "precision=fp32", "train.steps=3", "log.every=1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    # The port alone is given, since tests run side by side.
    env = with_path(STANDIN, STANDIN_DEVICES="3", PET_MASTER_PORT=str(free_port()))
    command = [*torchrun, ROOT / "train.py", *words, "run.dir=neuron"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "3 x Trainium (trn2); fp32, compiled" in done.stdout and "FSDP 3" in done.stdout
    myelin("train", *words, "device=cpu", "run.dir=cpu")
    losses, wanted = ([row["loss"] for row in read_metrics(Path(run))] for run in ("neuron", "cpu"))
    assert len(losses) == 3 and losses == pytest.approx(wanted, rel=1e-5)
