import os
import re
from pathlib import Path

import pytest

from myelin.parallel.layout import Layout
from myelin.trainer.precompile import distinct_ranks
from tests.support.ranks import myelin
from tests.support.steps import SMALL


def misses(finished):
    return [int(count) for count in re.findall(r"(\d+) cache misses", finished.output)]


def test_one_rank_plays_each_stage_and_share():
    assert distinct_ranks(Layout(shard=64)) == [0]
    assert distinct_ranks(Layout(pp=2, shard=16, tp=4)) == [0, 1, 2, 3, 64, 65, 66, 67]
    assert distinct_ranks(Layout(shard=8, ep=2, tp=2)) == [0, 1, 2, 3]


def test_a_run_that_compiles_nothing_is_refused():
    finished = myelin("precompile", *SMALL, "device=cpu", check=False)
    assert finished.code == 2 and "Add compile=true" in finished.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["parallel.tp=2 data.isolate_documents=true data.seq_len=512", "parallel.pp=2"]
)
def test_a_host_with_no_device_fills_the_neff_cache_for_four_ranks(tmp_path, layout):
    words = [*SMALL, *layout.split(), "precision=fp32", "train.steps=2", "train.global_batch=4"]
    words.append("model.config.vocab_size=64")  # uneven shards would have eager shapes of their own
    env = {"MYELIN_CACHE": tmp_path / "cache"}
    no_device = env | {"STANDIN_DEVICES": 0}
    filled = myelin(
        "precompile", *words, "cluster.instance=trn2.3xlarge", standin=True, env=no_device
    )
    assert len(misses(filled)) == 2 and all(misses(filled))
    assert f"The cache is {tmp_path}/cache/neff" in filled.output and not Path("outputs").exists()
    cached = set((tmp_path / "cache/neff").iterdir())
    trained = myelin("train", *words, ranks=4, standin=True, env=env)
    added = [file.read_text()[:150] for file in set((tmp_path / "cache/neff").iterdir()) - cached]
    if "pp" in layout:  # the stages' opening vote needs real peers
        assert [key for key in added if "((1,), torch.int32)" not in key] == []
    else:
        assert (misses(trained), added) == ([0], [])


@pytest.mark.slow
def test_inductors_cache_is_filled_with_the_collectives_of_four_ranks(tmp_path):
    words = ["recipe=mlp", "device=cpu", "compile=true", "parallel.traced=true", "train.steps=2"]
    words += ["cluster.ranks_per_node=4", "parallel.replicate=2"]  # two FSDP groups
    env = {"TORCHINDUCTOR_CACHE_DIR": os.fspath(tmp_path / "inductor")}
    (compiled,) = misses(myelin("precompile", *words, env=env))
    assert compiled > 0
    assert misses(myelin("train", *words, env=env)) == [0]
