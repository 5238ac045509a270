"""What `neuron-ls` and `neuron-monitor` print: model-written, after AWS's published schemas."""

import json
import os


def listing(chips=1, cores=4, processes=()):
    return [
        {
            "neuron_device": chip,
            "bdf": f"0000:{chip + 16:02x}:00.0",
            "cpu_affinity": "0-47,96-143",
            "numa_node": "0",
            "connected_to": None if chips == 1 else [(chip + 1) % chips],
            "nc_count": cores,
            "logical_neuroncore_config": 2,
            "memory_size": 96 * 2**30,
            "neuroncore_ids": list(range(chip * cores, (chip + 1) * cores)),
            "neuron_processes": [{"pid": pid, "command": "python"} for pid in processes],
        }
        for chip in range(chips)
    ]


def monitor_report(utilizations=(), ecc=None, errors=None):
    """One process for each utilisation; `ecc` is chip 1's, and `errors` the first process's."""
    no_ecc = {f"{m}_ecc_{k}": 0 for m in ("mem", "sram") for k in ("corrected", "uncorrected")}
    kinds = ("generic", "numerical", "transient", "model", "runtime", "hardware")

    def process(core, percent):
        cores = {str(i): {"neuroncore_utilization": 0} for i in range(len(utilizations))}
        cores[str(core)] = {"neuroncore_utilization": percent, "flops": 10**12}
        summary = dict.fromkeys(kinds, 0) | (errors if errors and core == 0 else {})
        report = {
            "neuroncore_counters": {"period": 5.0, "neuroncores_in_use": cores, "error": ""},
            "execution_stats": {"period": 5.0, "error_summary": summary, "error": ""},
        }
        return {"pid": 100 + core, "neuron_runtime_tag": "run", "error": "", "report": report}

    chips = [{"neuron_device_index": 0, **no_ecc}, {"neuron_device_index": 1, **no_ecc}]
    chips[1] |= ecc or {}
    return {
        "neuron_runtime_data": [process(*pair) for pair in enumerate(utilizations)],
        "system_data": {
            "neuron_hw_counters": {"period": 5.0, "neuron_devices": chips, "error": ""}
        },
        "instance_info": {"instance_type": "", "error": "metadata is disabled"},
        "neuron_hardware_info": {"neuron_device_count": 2, "error": ""},
    }


def install_tools(folder, chips, reports):
    """The environment in which the two tools print these. They insist on metadata being off."""
    folder.mkdir(exist_ok=True)
    outputs = {
        "neuron-ls": (json.dumps(chips, indent=4), ""),
        "neuron-monitor": ("\n".join(["a log line", *map(json.dumps, reports)]), "exec sleep 60"),
    }
    for name, (text, then) in outputs.items():
        (folder / f"{name}.txt").write_text(text + "\n")
        script = f'#!/bin/sh\n[ "$AWS_EC2_METADATA_DISABLED" = true ] && cat "$0.txt"\n{then}\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
