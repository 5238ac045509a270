"""Myelin's side of the NKI kernels, against stand-ins that keep their documented layouts."""

import logging
import os

import pytest
import torch

from myelin.common.errors import UserError
from myelin.models.kernels.attention import reference_attention
from myelin.trainer.backends.neuron_attention import Call, disagreement
from myelin.trainer.settings.compose import compose
from myelin.trainer.setup import decide
from tests.support.ranks import run_ranks
from tests.support.steps import SMALL, Rig, assert_close, observe

PACKED = (
    "optimizer=sgd data.isolate_documents=true data.seq_len=512 train.global_batch=2 "
    "model.config.num_attention_heads=4 model.config.num_key_value_heads=2"
)


def _prepare(rig, overrides):
    """What the start-up check logs or raises, and the kernels that the model is left with."""
    lines, log = [], logging.getLogger("myelin")
    log.setLevel(logging.INFO)
    log.handlers = [handler := logging.Handler()]
    handler.emit = lambda record: lines.append(record.getMessage())
    config = compose([*SMALL, *PACKED.split(), "compile=false", *overrides])
    setup = decide(config, rig.backend, rig.world, None)
    try:
        rig.backend.prepare(setup, config.data.isolate_documents, rig.world, rig.device)
    except UserError as error:
        lines.append(f"error: {error}")
    kernels = {m.kernel.__module__ for m in setup.model.modules() if hasattr(m, "kernel")}
    return "\n".join(lines), {name.rpartition(".")[2] for name in kernels}


def window(size):
    return ["model.config.model_type=mistral", f"model.config.sliding_window={size}"]


def _choices():
    rig, fp32 = Rig("neuron"), ["precision=fp32"]
    seen = {
        "bf16": _prepare(rig, []),
        "compiled": _prepare(rig, [*fp32, "compile=true"]),
        "unpacked": _prepare(rig, ["data.isolate_documents=false"]),
        "wide window": _prepare(rig, ["data.isolate_documents=false", *window(512)]),
        "window": _prepare(rig, ["data.isolate_documents=false", *window(511)]),
        "short": _prepare(rig, ["data.seq_len=100"]),
    }
    for fault in ("ignores-bounds", "wrong-gradient", "raises"):
        os.environ["STANDIN_NKI"] = fault if rig.world.rank == 1 else ""
        seen[fault] = _prepare(rig, [])
    os.environ["STANDIN_NKI"] = "raises"
    rig.backend.memory_bytes = lambda world: 12 * 2**20
    return seen | {"no room": _prepare(rig, [*fp32, "train.recompute=none"])}


@pytest.fixture(scope="module")
def choices():
    return run_ranks(2, _choices, standin=True)[0]


def test_start_up_uses_the_kernel_only_if_it_agrees_on_every_rank(choices, subtests):
    expected = {
        "bf16": ("nki_attention, which agrees with the reference", "nki_attention"),
        "compiled": ("nki_attention, which agrees with the reference", "nki_attention"),
        "unpacked": ("the compiler's flash kernel", "attention"),
        "wide window": ("the compiler's flash kernel", "attention"),  # NKI's needs bounds
        "window": ("nki_attention, which agrees with the reference", "nki_attention"),
        "short": ("because its length, 100, is no multiple of 512", "attention"),
        "ignores-bounds": ("On rank 1: its output differs", "attention"),
        "wrong-gradient": ("On rank 1: its key gradient differs", "attention"),
        "raises": ("On rank 1: AssertionError: out of SBUF", "attention"),
        "no room": ("error: Without its attention kernel", "attention"),
    }
    for case, (message, kernel) in expected.items():
        with subtests.test(case):
            log, kernels = choices[case]
            assert message in log and kernels == {kernel}
            assert ("error:" in log) == (case == "no room")


def _observe_with_nki(layouts):
    from myelin.models.kernels.choice import Kernels
    from myelin.models.kernels.nki_attention import attention
    from myelin.trainer.backends.neuron import Neuron

    Neuron.kernels = Kernels(attention=attention)
    return observe(layouts, "neuron")


def test_training_through_the_kernel_gives_the_reference_gradients():
    packed = f"{PACKED} model.config.num_hidden_layers=1"
    (wanted,) = run_ranks(1, observe, [packed])[0].values()
    layouts = [f"{packed} parallel.cp=2", f"{packed} compile=true train.recompute=full"]
    for run in run_ranks(2, _observe_with_nki, layouts, standin=True)[0].values():
        assert_close(run["steps"][1][2], wanted["steps"][1][2])
        assert run["held_out"] == pytest.approx(wanted["held_out"], rel=1e-5)


@pytest.mark.parametrize(
    ("kernel", "found"),
    [
        (reference_attention, None),
        (lambda q, k, v, starts: reference_attention(q, k, v, (starts - 1).clamp(0)), "output"),
        (lambda q, k, v, starts: reference_attention(q, k.flip(1), v, starts), "output"),
        (lambda q, k, v, starts: reference_attention(q, k, v, starts) * torch.nan, "output"),
    ],
    ids=["right", "bound off by one", "wrong key head", "not a number"],
)
def test_the_comparison_notices_small_faults_in_bf16(kernel, found):
    problem = disagreement(kernel, Call(1, 4, 2, 512, 16, torch.bfloat16), torch.device("cpu"))
    assert problem is None if found is None else f"its {found} differs" in problem
