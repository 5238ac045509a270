"""`torch.neuron`."""

import contextlib
import os

import torch

started = False  # by the first tensor, as on hardware
rng = torch.zeros(2, dtype=torch.int64)  # seed and offset, the 16 bytes that DTensor expects


class Event:
    def __init__(self, *args, **kwargs):
        pass

    def record(self, *args):
        pass

    wait = synchronize = record

    def query(self):
        return True


class Stream(Event):
    wait_stream = wait_event = Event.record

    def record_event(self, event=None):
        return event or Event()


def is_available():
    return device_count() > 0


def is_initialized():
    return True


def device_count():
    return int(os.environ.get("STANDIN_DEVICES", 1))


def set_device(index):
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        assert torch.distributed.is_initialized(), "set_device came before init_process_group"
    assert index == int(os.environ.get("LOCAL_RANK", 0)), "only neuron:LOCAL_RANK is valid"


def current_device():
    return 0  # Python backends have one index


def synchronize(device=None):
    pass


def max_memory_allocated(device=None):
    return 0


def current_stream(device=None):
    return Stream()


def stream(stream):
    return contextlib.nullcontext()


def device(index):
    return contextlib.nullcontext()


def manual_seed_all(seed):
    rng.copy_(torch.tensor([seed % 2**63, 0]))


def get_rng_state(device=None):
    return rng.clone().view(torch.uint8)


def set_rng_state(state, device=None):
    rng.copy_(state.view(torch.int64))


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork():
    return False
