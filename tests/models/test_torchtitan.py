"""Against torchtitan's Llama, through a checkpoint that its own model wrote on several ranks."""

import pytest
import torch

from myelin.trainer.settings.compose import compose
from tests.support.ranks import run_ranks
from tests.support.steps import Rig, Trial, assert_close

pytestmark = pytest.mark.slow

SETTINGS = [
    *("data=synthetic", "data.seq_len=64", "train.global_batch=2", "recipe=llama8b"),
    *("model.config.vocab_size=67", "model.config.hidden_size=48", "device=cpu"),
    *("model.config.intermediate_size=128", "model.config.num_hidden_layers=2"),
    *("model.config.num_attention_heads=4", "model.config.num_key_value_heads=2"),
]


def their_model():
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs

    sizes = {"dim": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 67}
    args = TransformerModelArgs(**sizes, multiple_of=16, rope_theta=500000, max_seq_len=64)
    model, random = Transformer(args), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(float(weight.dim() == 1), 0.2, generator=random)
    return model


def save_theirs(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    Rig()
    model = fully_shard(their_model(), mesh=init_device_mesh("cpu", (2,)))
    state = dict(model.state_dict())
    optimizer = get_optimizer_state_dict(model, torch.optim.AdamW(model.parameters(), lr=0))
    dcp.save(state | {"optimizer": optimizer, "train_state": {"step": 1}}, checkpoint_id=folder)


def step_ours(folder):
    trial = Trial(Rig(), compose([*SETTINGS, f"model.pretrained={folder}"]))
    batch = {n: torch.from_numpy(a) for n, a in trial.samples.read([0, 1]).arrays.items()}
    model = trial.step.model.module
    logits = model.logits(model.model(batch["inputs"])).detach() if trial.world.size == 1 else None
    return batch, logits, trial.train(1)[2]


def test_logits_and_gradients_match_torchtitan(tmp_path):
    pytest.importorskip("torchtitan")
    from torchtitan.models.llama3.model.state_dict_adapter import Llama3StateDictAdapter

    run_ranks(2, save_theirs, tmp_path / "step-1")
    batch, logits, gradients = run_ranks(1, step_ours, tmp_path / "step-1")[0]
    *_, sharded = run_ranks(3, step_ours, tmp_path / "step-1")[0]  # shards that cut through heads

    theirs = their_model()
    expected = theirs(batch["inputs"].long()).flatten(0, 1)
    assert expected.abs().max() > 2 and (logits - expected).abs().max() < 1e-4
    targets = batch["targets"].flatten().long()
    torch.nn.functional.cross_entropy(expected, targets, reduction="sum").backward()
    adapter = Llama3StateDictAdapter(theirs.model_args, None)
    wanted = adapter.to_hf({name: weight.grad for name, weight in theirs.named_parameters()})
    assert_close(gradients, wanted)
    assert_close(sharded, wanted)
