"""The profiler's interface. There is no device trace: torch's own goes in a session's folder."""

import enum
from pathlib import Path

from torch._C._profiler import _ExperimentalConfig

ProfileMode = enum.Enum("ProfileMode", ["DEVICE", "RUNTIME"])


class NeuronConfig(_ExperimentalConfig):
    def __init__(self, modes, profile_output_dir, correlate_device_time=False):
        assert modes and all(isinstance(mode, ProfileMode) for mode in modes)
        super().__init__()
        self.session = Path(profile_output_dir + "/session")


class NeuronProfiler:
    def __init__(self, config):
        self.session = config.session

    def export_trace(self, profile):
        self.session.mkdir()
        profile.export_chrome_trace(str(self.session / "trace.json"))
