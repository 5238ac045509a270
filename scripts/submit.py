"""`myelin submit`: plans a run, freezes it, and hands it to Slurm."""

import argparse
import shlex
import sys
import uuid
from dataclasses import replace

from ..common.errors import UserError
from ..common.files import cache_root
from ..trainer.backends.instances import expected_device
from ..trainer.config import Config
from ..trainer.settings.arguments import add_config_arguments, read_config
from .cluster import slurm
from .cluster.freeze import freeze_code
from .cluster.script import extra_options, literal_path, preparing_script, training_script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="print the script, which plain sbatch takes too"
    )
    parser.add_argument("--skip-plan", action="store_true", help="submit without `myelin plan`")


def run(arguments: argparse.Namespace) -> int:
    from ..trainer.control.run_folder import check_run_folder
    from ..trainer.inputs import tokens_are_ready

    config = _for_the_nodes(read_config(arguments))
    logs = config.run_dir / "logs"
    pattern = literal_path(logs)
    code = cache_root() / "code" / uuid.uuid4().hex
    script = training_script(config, code)
    check_run_folder(config, length_is_known=not config.train.epochs)
    if not arguments.skip_plan:
        _plan(config)
    freeze_code(code, config.model.implementation)
    if arguments.dry_run:
        print(script, end="")
        return 0

    needs_tokens = not tokens_are_ready(config)
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"run.dir={config.run_dir} cannot be written: {error}.") from error
    options, preparation = [f"--output={pattern}/job-%j.log"], None
    if needs_tokens:
        output = f"--output={pattern}/prepare-%A-%a.log"
        preparation = slurm.sbatch(preparing_script(config, code), output)
        options += [_dependency(config, preparation), "--kill-on-invalid-dep=yes"]
    try:
        job = slurm.sbatch(script, *options)
    except UserError:
        if preparation:
            slurm.call("scancel", preparation)
        raise

    if preparation:
        print(f"Submitted job {preparation} to tokenize the data. Training waits for it.")
        print(f"  watch  tail -F {shlex.quote(f'{logs}/prepare-{preparation}-0.log')}")
    print(f"Submitted job {job} on {config.cluster.nodes} x {config.cluster.instance}.")
    print(f"  watch  tail -F {shlex.quote(f'{logs}/job-{job}.log')}")
    print(f"  stop   scancel {job}")
    return 0


def _for_the_nodes(config: Config) -> Config:
    """Names the device, so that a node that has lost its own fails rather than use its CPU."""
    if not config.cluster.instance:
        raise UserError(
            "cluster.instance is not set. Name the nodes' type, as in "
            "cluster.instance=trn2.48xlarge, or use cluster.instance=cpu to try Slurm out."
        )
    device, _ = expected_device(config.device, config.cluster.instance)
    folder = replace(config.run, dir=str(config.run_dir.absolute()))
    return replace(config, device=device, run=folder)


def _plan(config: Config) -> None:
    from ..trainer.plan.planner import make_plan
    from ..trainer.plan.show import as_text

    plan = make_plan(config)
    print(as_text(plan), file=sys.stderr)  # standard output may be going to a script
    if plan.problems:
        raise UserError(
            f"Nothing was submitted. {' '.join(plan.problems)} --skip-plan submits it anyway."
        )


def _dependency(config: Config, preparation: str) -> str:
    """An option on sbatch's command line replaces the script's, so the user's own is repeated."""
    given = [word for word in extra_options(config.cluster) if word.startswith("--dependency=")]
    return (f"{given[-1]}," if given else "--dependency=") + f"afterok:{preparation}"
