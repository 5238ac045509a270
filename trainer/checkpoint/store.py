"""The `checkpoints/step-N/` folders of a run."""

import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path

from ...parallel.shards import Shard
from ..world import World
from .config import CheckpointConfig


class Checkpoints:
    def __init__(self, run_dir: Path, config: CheckpointConfig, world: World) -> None:
        self.folder, self.config, self.world = run_dir / "checkpoints", config, world

    def restore(self, state: Mapping[str, Shard]) -> int:
        """Fills `state` from the newest checkpoint and returns its step, or 0 if there is none."""
        steps = self.world.on_main(lambda: saved_steps(self.folder))
        if steps:
            load(self.folder / f"step-{steps[-1]}", state, self.world)
        return steps[-1] if steps else 0

    def save(self, step: int, state: Mapping[str, Shard]) -> None:
        import torch.distributed.checkpoint as dcp

        from .pieces import Piece, SavePieces

        draft = self.folder / f".step-{step}"
        self.world.on_main(lambda: shutil.rmtree(draft, ignore_errors=True))
        with warnings.catch_warnings(action="ignore"):
            dcp.save(
                {name: Piece(shard) for name, shard in state.items()},
                checkpoint_id=draft,
                planner=SavePieces(),
                process_group=self.world.hosts,
                no_dist=self.world.size == 1,
            )
        self.world.on_main(lambda: self._publish(draft, step))

    def wait(self) -> None:
        """Returns once every save so far is on disk."""

    def _publish(self, draft: Path, step: int) -> None:
        draft.rename(self.folder / f"step-{step}")
        for old in saved_steps(self.folder)[: -self.config.keep]:
            shutil.rmtree(self.folder / f"step-{old}")


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def load(checkpoint: Path, state: Mapping[str, Shard], world: World) -> None:
    """Fills `state`, which may be any part of what was saved, cut in any way."""
    import torch.distributed.checkpoint as dcp

    from .pieces import LoadPieces, Piece

    with warnings.catch_warnings(action="ignore"):
        dcp.load(
            {name: Piece(shard) for name, shard in state.items()},
            checkpoint_id=checkpoint,
            planner=LoadPieces(),
            process_group=world.hosts,
            no_dist=world.size == 1,
        )
