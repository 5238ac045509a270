import json
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from myelin.trainer.backends import node
from myelin.trainer.backends.neuron_tools import Monitor, Reading
from myelin.trainer.health.findings import Finding, Progress, judge, odd_nodes
from myelin.trainer.settings.compose import compose
from tests.support.neuron_documents import install_tools, listing, monitor_report
from tests.support.ranks import STANDIN, launch, run_ranks


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def add_efa(root, name, state="4: ACTIVE", driver="efa"):
    write(root, {f"class/infiniband/{name}/ports/1/state": state})
    (root / f"class/infiniband/{name}/device").mkdir()
    (root / f"class/infiniband/{name}/device/driver").symlink_to(root / f"bus/pci/drivers/{driver}")


def troubles(findings):
    return [(f.node, f.check, f.status, f.detail) for f in findings if f.status != "ok"]


def test_the_listing_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tools(tmp_path, listing(16), [])["PATH"])
    assert list(node.neuron_chips(None)) == [("ok", "16 chips, 64 logical cores, 1536 GiB")]
    (tmp_path / "neuron-ls").write_text("#!/bin/sh\necho no driver; exit 1")
    ((status, detail),) = node.neuron_chips(None)
    assert status == "fault" and detail.endswith("no driver")


def test_the_monitor_reads_on_past_a_broken_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tools(tmp_path, [], [])["PATH"])
    report = json.dumps(monitor_report([40]))
    (tmp_path / "neuron-monitor.txt").write_text(f"{report[:50]}\n7\n{report}\n")
    with closing(Monitor()) as monitor:
        monitor.has_spoken.wait(60)
        reading = monitor.take()
    assert (reading.reports, reading.utilizations) == (1, [0.4])


def test_reports_are_read():
    reading = Reading()
    reading.add({"neuron_runtime_data": None, "system_data": {"neuron_hw_counters": None}})
    reading.add({"neuron_runtime_data": [{"pid": 1, "error": "gone", "report": None}]})
    for _ in range(2):
        reading.add(monitor_report([40, 60], {"mem_ecc_uncorrected": 1}, {"hardware": 2}))
    assert reading.utilizations == [0.4, 0.6, 0.4, 0.6]
    assert reading.faults() == [
        "chip 1 had 2 uncorrected ECC errors",
        "4 executions ended in a hardware error",
    ]


def _check_node(sysfs, words, nodes):
    node.SYSFS = sysfs
    return node.check_node(compose(words), nodes).findings


def test_each_fault_of_a_trainium_node_is_named(tmp_path):
    chips = [chip for chip in listing(16) if chip["neuron_device"] != 5]
    chips[0]["neuron_processes"] = [{"pid": 4242, "command": "python"}]
    env = install_tools(tmp_path / "bin", chips, [monitor_report(ecc={"sram_ecc_uncorrected": 1})])
    sysfs, devices = tmp_path / "sys", "devices/virtual/neuron_device"
    health = {
        f"{devices}/neuron0/health_status/unhealthy_components": "",
        f"{devices}/neuron2/health_status/unhealthy_components": "hbm,link_efa",
        f"{devices}/neuron3/health_status/ecc_counters/mem_ecc_uncorrected": 2,
        f"{devices}/neuron4/stats/hardware/mem_ecc_uncorrected": 0,
    }
    write(sysfs, health)
    add_efa(sysfs, "mlx5_0", driver="mlx5_core")
    Path("file").touch()
    words = ["cluster.instance=trn2.48xlarge", "run.dir=file/run"]
    env |= {"STANDIN_DEVICES": 60}
    (findings,) = run_ranks(1, _check_node, sysfs, words, 2, standin=True, env=env)
    assert [(f.check, f.detail.partition(". L")[0]) for f in findings if f.status == "fault"] == [
        ("devices", "torch sees 60 devices; a trn2.48xlarge has 64."),
        ("chips", "A trn2.48xlarge has 16 chips. Missing: [5]."),
        ("chips", "chip 0 is held by the processes [4242]"),
        ("errors", "chip 1 had 1 uncorrected ECC errors"),
        ("errors", "chip 2 reports these as unhealthy: hbm,link_efa"),
        ("errors", "chip 3 has mem_ecc_uncorrected = 2 since the driver loaded"),
        ("efa", "No EFA device"),
        ("disk", "file/run cannot be written: Not a directory"),
    ]


def test_efa_ports_and_shared_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(node, "SYSFS", tmp_path)
    assert list(node.efa(is_needed=False)) == [("ok", "0 EFA devices")]
    add_efa(tmp_path, "rdmap1")
    add_efa(tmp_path, "rdmap2", "1: DOWN")
    assert list(node.efa(True)) == [
        ("ok", "2 EFA devices"),
        ("fault", "rdmap2 is not active: 1: DOWN"),
    ]
    monkeypatch.setenv("TORCH_NEURONX_NEFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(node, "_filesystem", lambda path: "lustre")
    assert "holds locks" in dict(node.neuron_cache(2))["fault"]


def test_a_node_unlike_the_rest_is_named():
    found = [Finding(f"n{i}", "efa", "ok", f"{n} EFA devices") for i, n in enumerate((16, 15, 16))]
    assert [finding.node for finding in odd_nodes(found)] == ["n1"]
    assert [finding.node for finding in odd_nodes(found[:2])] == [None]
    assert not list(odd_nodes(found[::2]))


at = partial(Progress, "", "")


def allocation(**special):
    """Three nodes of two devices. `n1_0=...` replaces the progress of device 0 of node n1."""
    rest = special.get("rest", at("done", 150, 200, 50))
    return [
        replace(special.get(f"n{n}_{d}", rest), node=f"n{n}", device=f"neuron:{d}")
        for n in range(3)
        for d in range(2)
    ]


def test_the_slow_or_faulty_device_is_named():
    assert not troubles(judge(allocation(), True))
    slow = allocation(n0_1=at("done", 120, 200, 50), n2_1=at("done", 75, 80, 50))
    assert troubles(judge(slow, True)) == [
        ("n0", "matmul", "warning", "neuron:1 is slow: 120 TFLOP/s a device, 80% of the median"),
        ("n2", "matmul", "fault", "neuron:1 is slow: 75 TFLOP/s a device, 50% of the median"),
        (
            "n2",
            "all-reduce",
            "fault",
            "this node is slow: 80 GB/s within a node, 40% of the median",
        ),
    ]
    assert "fault" not in {finding.status for finding in judge(slow, is_steady=False)}

    waiting, cut_off = at("all-reduce"), at("all-reduce", error="reset", failed_at=9)
    cases = [
        ("n1", allocation(rest=waiting, n1_0=at("matmul"))),
        ("n1", allocation(rest=cut_off, n1_1=at("all-reduce", error="died"))),
        ("n1", allocation(rest=cut_off, n1_1=at("start", error="no core", failed_at=8))),
        (None, allocation(rest=cut_off)),
        (None, allocation(rest=waiting)),
    ]
    for blamed, ranks in cases:
        assert [(f.node, f.status) for f in judge(ranks, True)] == [(blamed, "fault")]


def _doctor_as_a_node(sysfs, words):
    """Returns the exit code, so that every node's can be seen."""
    import argparse

    from myelin.scripts import doctor

    node.SYSFS = sysfs
    os.environ.update(
        LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", SLURMD_NODENAME=f"n{os.environ['RANK']}"
    )
    doctor.add_arguments(parser := argparse.ArgumentParser())
    return doctor.run(parser.parse_intermixed_args(words))


def doctor(nodes, sysfs, *words, **options):
    finished = launch(nodes, _doctor_as_a_node, sysfs, list(words), **options)
    assert finished.code == 0, finished.output
    return finished.results, finished.output


def test_a_healthy_machine_passes(tmp_path):
    codes, output = doctor(1, tmp_path, "device=cpu", "--size", "64")
    assert codes == [0] and output.endswith("No faults.\n") and "TFLOP/s a device" in output


@pytest.mark.slow
@pytest.mark.parametrize("broken", [None, 3])
def test_an_allocation_names_the_device_that_miscalculates(tmp_path, broken):
    add_efa(tmp_path, "rdmap1")
    env = install_tools(tmp_path / "bin", listing(cores=2), [monitor_report()])
    path = os.pathsep.join(filter(None, [str(STANDIN), os.environ.get("PYTHONPATH")]))
    env |= {"PYTHONPATH": path, "STANDIN_DEVICES": 2, "STANDIN_BROKEN": broken}
    codes, output = doctor(2, tmp_path, "--json", "--size", "64", standin=True, env=env)
    (report,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    found = [f for f in report["findings"] if "slow" not in f["detail"]]
    if broken:
        assert (codes, report["ok"], report["faulty_nodes"]) == ([0, 1], False, ["n1"])
        assert found[-1]["detail"] == "neuron:1 of n1 failed: the product is wrong"
    else:
        assert {finding["status"] for finding in found} <= {"ok", "warning"}
        assert "within a node" in found[-2]["detail"] and "over 4 ranks" in found[-1]["detail"]


def test_a_node_that_waits_in_vain_reports_for_itself(tmp_path):
    env = {"WORLD_SIZE": 2}
    codes, output = doctor(1, tmp_path, "device=cpu", "--timeout", "1", env=env)
    assert codes == [3] and "The 2 nodes did not meet" in output
