"""The EC2 instance types that Myelin knows, from AWS's and NVIDIA's data sheets. Free of torch."""

from dataclasses import dataclass

from ...common.errors import UserError, suggest
from ..settings.cluster import ClusterConfig
from ..world import World

_MOST_RANKS = 2**16  # playing one rank of a job takes time for every group in its mesh


@dataclass(frozen=True)
class Chip:
    name: str
    device: str  # the backend that drives it
    ranks: int  # on Trainium, with the default two physical cores to a logical one
    memory_gib: int
    bf16_tflops: int  # dense
    link_gb_per_s: int  # to the node's other chips, both directions together


@dataclass(frozen=True)
class Instance:
    name: str
    chip: Chip
    chips: int
    efa_gbit_per_s: int  # 0 where nodes cannot be joined

    @property
    def ranks(self) -> int:
        return self.chips * self.chip.ranks


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("trn2", "neuron", 4, 96, 667, 1024),
        Chip("trn3", "neuron", 4, 144, 671, 2048),
        Chip("H100", "cuda", 1, 79, 989, 900),
        Chip("H200", "cuda", 1, 139, 989, 900),
    )
}
INSTANCES = {
    instance.name: instance
    for instance in (
        Instance("trn2.3xlarge", CHIPS["trn2"], 1, 0),
        Instance("trn2.48xlarge", CHIPS["trn2"], 16, 3200),
        Instance("trn2u.48xlarge", CHIPS["trn2"], 16, 3200),
        Instance("trn3.48xlarge", CHIPS["trn3"], 16, 3200),
        Instance("trn3en.24xlarge", CHIPS["trn3"], 4, 800),
        Instance("p5.48xlarge", CHIPS["H100"], 8, 3200),
        Instance("p5en.48xlarge", CHIPS["H200"], 8, 3200),
    )
}


def find_instance(name: str) -> Instance:
    """SageMaker's names, such as ml.trn2.48xlarge, serve too."""
    plain = name.lower().removeprefix("ml.")
    if plain.startswith(("trn1", "inf")):
        raise UserError(
            f"cluster.instance={name}: native PyTorch runs on Trn2 and Trn3 only. Use one of "
            "those, such as trn2.48xlarge."
        )
    if plain not in INSTANCES:
        raise UserError(f"cluster.instance={name} is not known. {suggest(plain, INSTANCES)}")
    return INSTANCES[plain]


def expected_device(device: str, name: str | None) -> tuple[str, Instance | None]:
    """The settings `device` and `cluster.instance` together. The instance `cpu` is None."""
    if not name:
        return device, None
    instance = None if name == "cpu" else find_instance(name)
    own = instance.chip.device if instance else "cpu"
    if device not in ("auto", own):
        raise UserError(
            f"device={device} does not match cluster.instance={name}, which trains on {own}. "
            "Use device=auto."
        )
    return own, instance


def first_rank(cluster: ClusterConfig, instance: Instance | None, devices: int) -> World:
    """Of a job on the cluster. `devices` are those of a node that is no known instance."""
    on_node = cluster.ranks_per_node or (instance.ranks if instance else devices)
    if instance and on_node > instance.ranks:
        raise UserError(
            f"cluster.ranks_per_node={on_node}, but {instance.name} has {instance.ranks}."
        )
    if instance and cluster.nodes > 1 and not instance.efa_gbit_per_s:
        raise UserError(
            f"cluster.nodes={cluster.nodes}, but {instance.name} has no network for training "
            "across nodes. Use a larger instance type."
        )
    if (ranks := on_node * cluster.nodes) > _MOST_RANKS:
        raise UserError(
            f"cluster.nodes={cluster.nodes} makes {ranks:,} ranks. Use at most {_MOST_RANKS:,}."
        )
    return World(0, ranks, 0, on_node)
