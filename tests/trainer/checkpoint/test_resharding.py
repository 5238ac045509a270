"""Whatever pieces the ranks hold, any other pieces come back bit for bit, also through DCP."""

import itertools
import math
import random
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from myelin.parallel.shards import Shard
from myelin.trainer.backends.choice import choose_backend
from myelin.trainer.checkpoint import writer
from myelin.trainer.checkpoint.reader import open_checkpoint
from myelin.trainer.checkpoint.store import Checkpoints
from myelin.trainer.settings.compose import compose
from myelin.trainer.world import World
from tests.support.ranks import run_ranks

RANKS, SEEDS, SMALL_CHUNK = 4, range(25), 200
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8]


def tensors(seed, step):
    """Random bits, so NaNs and denormals too, in up to three dimensions."""
    shapes, bits, made = random.Random(seed), random.Random(f"{seed} {step}"), {}
    for number in range(10):
        shape = [shapes.randint(1, 9) for _ in range(shapes.randint(0, 3))]
        dtype = shapes.choice(DTYPES)
        content = bytearray(bits.randbytes(math.prod(shape) * dtype.itemsize))
        made[f"t.{number}"] = torch.frombuffer(content, dtype=dtype).view(shape)
    return made


def cut(tensor, most, chance):
    """A random grid of at most `most` boxes, some of them empty."""
    axes = []
    for length in tensor.shape:
        parts = chance.randint(1, most)
        most //= parts
        edges = [0, *sorted(chance.choices(range(length + 1), k=parts - 1)), length]
        axes.append([slice(*pair) for pair in itertools.pairwise(edges)])
    return [
        Shard(tensor[region], tensor.shape, tuple(part.start for part in region))
        for region in itertools.product(*axes)
    ]


def held_by(rank, seed, step):
    """Ranks beyond the number of boxes hold a replica or, as in a pipeline, nothing."""
    chance, state = random.Random(seed), {}
    for name, tensor in tensors(seed, step).items():
        boxes = cut(tensor, RANKS, chance)
        boxes += chance.choices([*boxes, None], k=RANKS - len(boxes))
        chance.shuffle(boxes)
        if boxes[rank]:
            state[name] = boxes[rank]
    return state


def save_all(folder):
    backend, world = choose_backend("cpu"), World.from_environment()
    backend.start(world)
    writer.CHUNK_BYTES = SMALL_CHUNK
    config, state = compose([]), {}
    for seed in SEEDS:
        config.run.dir = f"{folder}/{seed}"
        checkpoints = Checkpoints(config, "", lambda: state, backend, world)
        for step in (1, 2):  # the second reuses the buffers and DCP's metadata
            state.clear()
            state.update(held_by(world.rank, seed, step))
            checkpoints.save(step)
            for shard in state.values():  # as training would, while the save is under way
                shard.tensor.zero_()
        checkpoints.wait()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run_ranks(RANKS, save_all, folder)
    return folder


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).tolist()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_any_cut_reads_back_what_any_other_wrote(saved):
    for seed, step in itertools.product(SEEDS, (1, 2)):
        folder = Path(saved, f"{seed}/checkpoints/step-{step}")
        checkpoint, wholes = open_checkpoint(folder), tensors(seed, step)
        chance = random.Random(-seed - step)
        for name, whole in wholes.items():
            for box in cut(whole, 7, chance):
                target = box.holding(torch.zeros_like(box.tensor))
                checkpoint.load({name: target})
                assert bits(target.tensor) == bits(box.tensor), (seed, name, box.offset)
                assert bits(checkpoint.read(name, box.region)) == bits(box.tensor)

            chunks = [chunk for _, chunk in checkpoint.tensors[name].chunks]
            assert sum(math.prod(c.size) for c in chunks) == whole.numel(), "written just once"
            assert all(
                math.prod(c.size) * whole.itemsize <= SMALL_CHUNK or c.size[0] == 1 for c in chunks
            )

        by_dcp = {name: torch.zeros_like(whole) for name, whole in wholes.items()}
        dcp.load(by_dcp, checkpoint_id=folder)
        assert {n: bits(t) for n, t in by_dcp.items()} == {n: bits(t) for n, t in wholes.items()}
