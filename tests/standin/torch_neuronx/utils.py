import os


def get_platform_target():
    return os.environ.get(
        "NEURON_PLATFORM_TARGET_OVERRIDE", os.environ.get("STANDIN_TARGET", "trn2")
    )


def get_logical_neuron_cores():
    return os.environ.get("NEURON_LOGICAL_NC_CONFIG", "2")
