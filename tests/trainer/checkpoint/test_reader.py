import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch

from myelin.common.errors import UserError
from myelin.parallel.shards import Shard
from myelin.trainer.checkpoint.format import CONFIG, INDEX, MANIFEST, Damaged, data_file
from myelin.trainer.checkpoint.reader import open_checkpoint
from tests.support.runs import assert_identical, state


def read_everything(folder):
    return open_checkpoint(folder).config, state(folder)


def test_a_run_folder_stands_for_its_newest_checkpoint(run, tmp_path):
    assert open_checkpoint(run).step == 12
    assert open_checkpoint(run / "checkpoints/step-8").step == 8
    assert open_checkpoint(run).config.train.global_batch == 7
    with pytest.raises(UserError, match="not a run folder or a checkpoint"):
        open_checkpoint(tmp_path / "missing")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="has no checkpoint yet"):
        open_checkpoint(run)


@pytest.mark.parametrize("name", [MANIFEST, INDEX, CONFIG, data_file(0)])
def test_every_flipped_bit_and_lost_end_is_caught(run, name):
    folder, chance = run / "checkpoints/step-12", random.Random(0)
    file, whole = folder / name, (folder / name).read_bytes()
    variants = [b"", whole[:-1], whole[: len(whole) // 2]]
    for _ in range(20):
        variants.append(bytearray(whole))
        variants[-1][chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
    for variant in variants:
        file.write_bytes(variant)
        with pytest.raises(UserError, match=r"step-12 (is damaged|has checkpoint format)"):
            read_everything(folder)
    file.unlink()
    with pytest.raises(Damaged, match=f"{name} is missing"):
        read_everything(folder)


def test_a_newer_format_is_refused_and_not_taken_for_damage(run):
    file = run / "checkpoints/step-12" / MANIFEST
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(UserError, match=r"format 2.*Upgrade") as refusal:
        open_checkpoint(run)
    assert not isinstance(refusal.value, Damaged)


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_reading_unpickles_nothing(run, uninterrupted, monkeypatch):
    (run / "checkpoints/step-12/.metadata").write_bytes(pickle.dumps(Planted()))
    expected = state(uninterrupted)
    monkeypatch.delattr(torch, "load")
    assert_identical(state(run), expected)
    assert not Path("ran").exists()


def test_another_model_is_a_mistake_and_not_damage(run):
    checkpoint = open_checkpoint(run)
    name = next(name for name, saved in checkpoint.tensors.items() if saved.shape == (32,))
    with pytest.raises(UserError, match=r"has shape \[32\].*needs it with shape \[31\]"):
        checkpoint.load({name: Shard.whole(torch.zeros(31))})
    with pytest.raises(UserError, match=r"model\.other is not in"):
        checkpoint.load({"model.other": Shard.whole(torch.zeros(1))})
