"""What a browser would be sent, from a real TensorBoard on loopback, with each of its readers."""

import html
import json
import re
import sys
import time
from contextlib import closing
from subprocess import PIPE
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from myelin.trainer.reporting.records import Records
from myelin.trainer.settings.compose import compose

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tensorboard")]

SAMPLE = "<img src=x onerror=alert(1)>\n\n# *not* [markup](http://a)\r</pre>```\n\t&amp;"


def launch(folder, after, steps, *overrides):
    """A launch that resumes `after` a step. Its values tell it from other launches."""
    folder.mkdir(exist_ok=True)
    with closing(Records(compose([f"run.dir={folder}", *overrides]), after)) as records:
        for step in steps:
            evaluated = {"eval_loss": after} if step % 4 == 0 else {}
            records.write({"step": step, "loss": after, "lr": 1, "memory_gib": 1} | evaluated)
        records.boards.add_text("sample", SAMPLE, steps[-1])


@pytest.fixture(scope="module", params=["auto", "false"], ids=["default reader", "Python reader"])
def ask(request, tmp_path_factory):
    outputs = tmp_path_factory.mktemp("outputs")
    for name, resumed in {"killed": range(6, 11), "skipped": [9, 10], "stopped": [6]}.items():
        for after, steps in ((0, range(1, 9)), (5, resumed)):
            launch(outputs / name, after, steps, f"optimizer.lr={len(resumed)}")
    words = ["--logdir", outputs, "--host=127.0.0.1", "--port=0", f"--load_fast={request.param}"]
    command = [sys.executable, "-m", "tensorboard.main", *words]
    server = psutil.Popen(command, stderr=PIPE, text=True)
    try:
        address = next(filter(None, (re.search(r"http://127\S+", line) for line in server.stderr)))
        opener = build_opener(ProxyHandler({}))

        def ask(route, **query):
            return json.load(opener.open(f"{address[0]}data/plugin/{route}?{urlencode(query)}"))

        def is_loaded(run):  # the sample is the last thing that a launch writes
            if "sample/text_summary" not in ask("text/tags").get(run, ()):
                return False
            return ask("text/text", run=run, tag="sample/text_summary")[-1]["step"] != 8

        deadline = time.monotonic() + 120
        while not all(is_loaded(f"{run.name}/tensorboard") for run in outputs.iterdir()):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        yield ask
    finally:
        for process in [*server.children(), server]:
            process.kill()
        server.communicate()


@pytest.mark.parametrize(
    ("run", "resumed"), [("killed", range(6, 11)), ("skipped", [9, 10]), ("stopped", [6])]
)
def test_a_curve_has_no_step_that_a_restart_lost(ask, run, resumed):
    expected = [(step, 0) for step in range(1, 6)] + [(step, 5) for step in resumed]
    for tag, every in (("loss/train", 1), ("loss/held_out", 4)):
        points = ask("scalars/scalars", run=f"{run}/tensorboard", tag=tag)
        drawn = list(dict.fromkeys((step, value) for _, step, value in points))
        assert drawn == [point for point in expected if point[0] % every == 0]


def test_the_loss_comes_first(ask):
    tags = sorted(ask("scalars/tags")["killed/tensorboard"])
    assert tags == ["loss/held_out", "loss/train", "optimizer/lr", "system/memory_gib"]


def test_hparams_opens_on_the_settings_that_differ(ask):
    experiment = ask("hparams/experiment", request='{"includeMetrics": true}')
    assert [it["name"] for it in experiment["hparamInfos"] if it["differs"]] == ["optimizer.lr"]
    assert experiment["metricInfos"][0]["name"]["tag"] == "loss/held_out"


def test_text_stays_text(ask):
    page = ask("text/text", run="killed/tensorboard", tag="sample/text_summary")[-1]["text"]
    assert re.findall(r"<([^/][^>]*)>", page) == ["table", "tbody", "tr", "td", "pre", "code"]
    assert html.unescape(re.sub(r"<[^>]*>", "", page)).split() == SAMPLE.split()
