"""The ParallelCluster config, under aws-parallelcluster's own schema and validators."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from myelin.trainer.backends.instances import find_instance
from tests.support.aws import offline_aws
from tests.support.ranks import ROOT, free_port

CONFIG = (ROOT / "scripts/cluster/pcluster.yaml").read_text()
PYTHON = Path(os.environ.get("PCLUSTER_PYTHON", ROOT / ".venv-pcluster/bin/python"))


def on_demand():
    """The change that the config's comment describes."""
    config = yaml.safe_load(CONFIG)
    queue = config["Scheduling"]["SlurmQueues"][0]
    del queue["CapacityType"], queue["CapacityReservationTarget"]
    queue["ComputeResources"][0]["MinCount"] = 0
    queue["Networking"]["PlacementGroup"]["Enabled"] = True
    return yaml.safe_dump(config)


@pytest.mark.slow
def test_parallelcluster_accepts_the_config_and_refuses_broken_ones():
    if not PYTHON.exists():
        pytest.skip(f"needs aws-parallelcluster in an environment of its own, at {PYTHON}")
    broken = {
        "Unknown field": CONFIG.replace("Efa:", "EFA:"),
        "ubuntu2404": CONFIG.replace("ubuntu2404", "ubuntu2004"),
        "same value": CONFIG.replace("MinCount: 4", "MinCount: 2"),
        "increments": CONFIG.replace("4800", "5000"),
        "Prolog": CONFIG.replace("KillWait: 300", "Prolog: /bin/true"),
        "placement group": CONFIG.replace("Enabled: false", "Enabled: true"),
    }
    texts = [CONFIG, on_demand(), *broken.values()]
    files = [Path(f"{number}.yaml") for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    command = [PYTHON, Path(__file__).with_name("check_pcluster.py"), *files]
    output = subprocess.check_output(command, env=offline_aws(free_port()))

    problems = [" ".join(json.loads(line)) for line in output.splitlines()]
    assert problems[:2] == ["", ""]
    for expected, problem in zip(broken, problems[2:], strict=True):
        assert expected.lower() in problem.lower()


def test_the_accelerator_queue_is_of_a_type_that_myelin_trains_on():
    """ParallelCluster's schema takes any name for an instance type."""
    resource = yaml.safe_load(CONFIG)["Scheduling"]["SlurmQueues"][0]["ComputeResources"][0]
    assert find_instance(resource["InstanceType"]).efa_gbit_per_s
    assert resource["Efa"] == {"Enabled": True}


def test_the_set_up_script_parses():
    subprocess.run(["bash", "-n", ROOT / "scripts/cluster/setup-node.sh"], check=True)
