"""Chooses the checkpoint that a run goes on from, and restores it."""

import itertools
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ...common.errors import UserError
from ...parallel.shards import Shard
from ..backends.base import Backend
from ..config import Config
from ..control.run_folder import DATA_PATHS, LENGTH, check_same_run
from ..optim.schedule import lr_factor
from ..reporting.console import log
from ..world import World
from .format import Damaged, saved_checkpoints
from .generators import restore_generators
from .reader import Checkpoint


class _Superseded(UserError):
    """The checkpoint has learnt from steps that `train.skip` now leaves out."""


def resume(
    config: Config, fingerprint: str, state: Mapping[str, Shard], backend: Backend, world: World
) -> int:
    """Fills `state` from the newest good checkpoint and returns its step; 0 if there are none."""

    def restore(folder: Path) -> None:
        checkpoint = Checkpoint(folder)
        checkpoint.load(state)
        restore_generators(checkpoint, backend, world)

    passed_over: dict[Path, UserError] = {}
    for step, folder in reversed(world.on_main(lambda: saved_checkpoints(config.run_dir)).items()):
        try:
            world.on_main(partial(_check, folder, step, config, fingerprint))
            world.on_all(partial(restore, folder))
        except (Damaged, _Superseded) as reason:
            passed_over[folder] = reason
            continue
        # Only now: with all of them set aside, the next attempt would start afresh.
        world.on_main(partial(_set_aside, passed_over))
        if world.is_main:
            _explain_extension(Checkpoint(folder).config, config, step)
        return step
    if passed_over:
        raise UserError(
            f"No checkpoint can be resumed. {' '.join(map(str, passed_over.values()))} Nothing was "
            "changed. Put a good copy in checkpoints/, or choose another run.dir to start afresh."
        )
    return 0


def _check(folder: Path, step: int, config: Config, fingerprint: str) -> None:
    checkpoint = Checkpoint(folder)
    if checkpoint.step != step:
        raise Damaged(f"{folder} is damaged: it holds step {checkpoint.step}.")
    for name in checkpoint.manifest.files:
        checkpoint.checked(name)
    saved, is_same_data = checkpoint.config, checkpoint.manifest.data_fingerprint == fingerprint
    free = LENGTH if config.train.steps >= saved.train.steps else ()
    check_same_run(saved, config, but_for=free + (DATA_PATHS if is_same_data else ()))
    if not is_same_data:
        raise UserError(
            f"The data has changed since {folder} was saved, so going on would repeat some samples "
            "and miss others. Put data.path back as it was, or start a new run from these weights "
            f"with another run.dir and model.pretrained={folder}."
        )
    was, now = (_skipped_up_to(step, settings) for settings in (saved, config))
    if was - now:
        raise UserError(
            f"{folder} was trained with train.skip={saved.train.skip}. Keep those steps in "
            "train.skip to resume it."
        )
    if now - was:
        raise _Superseded(f"{folder} was trained on step {min(now - was)}, which is in train.skip.")


def _skipped_up_to(step: int, config: Config) -> set[int]:
    return {k for steps in config.train.skipped() for k in steps[: max(0, step + 1 - steps.start)]}


def _set_aside(reasons: Mapping[Path, UserError]) -> None:
    for folder, reason in reasons.items():
        kind = "damaged" if isinstance(reason, Damaged) else "superseded"
        names = (f"{folder.name}-{kind}-{number}" for number in itertools.count(1))
        places = (folder.parent / "set-aside" / name for name in names)
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        folder.rename(place)
        log.warning(f"{reason} It was moved to {place}.")


def _explain_extension(saved: Config, config: Config, step: int) -> None:
    before, after = saved.train.steps, config.train.steps
    if after > before:
        was = config.optimizer.lr * lr_factor(config.schedule, step, before)
        now = config.optimizer.lr * lr_factor(config.schedule, step + 1, after)
        log.info(
            f"Extending the run from {before:,} to {after:,} steps. The schedule stretches to fit, "
            f"so the learning rate goes from {was:.3g} at step {step:,} to {now:.3g} at the next."
        )
