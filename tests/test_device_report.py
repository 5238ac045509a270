"""The script for people with hardware, tried on the stand-in device."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import ROOT, STANDIN


def report(*words, **variables):
    path = os.pathsep.join([str(STANDIN), str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.device_report", "--quick", *words]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path} | variables, timeout=1200)
    text = Path("outputs/device-report.md").read_text()
    return done.returncode, re.findall(r"^## (\w+): (\w+)", text, re.M), text


@pytest.mark.slow
def test_a_sound_device_passes_every_check():
    code, verdicts, text = report()
    assert code == 0 and [verdict for _, verdict in verdicts] == ["passed"] * 5, text


@pytest.mark.slow
def test_a_faulty_device_fails_and_is_still_reported():
    faults = {"STANDIN_BROKEN": "0", "STANDIN_NKI": "wrong-gradient"}
    code, verdicts, text = report("--only", "equivalence", "kernel", **faults)
    assert (code, verdicts) == (1, [("equivalence", "FAILED"), ("kernel", "FAILED")])
    assert "(limit 0.0001) at " in text and "its key gradient differs" in text
