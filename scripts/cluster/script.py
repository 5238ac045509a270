"""Writes batch scripts. Settings travel in a quoted here-document, so no shell ever reads them."""

import re
import shlex
import sys
from pathlib import Path

from ...common.errors import UserError
from ...common.files import cache_root
from ...trainer.backends.instances import expected_device
from ...trainer.config import Config
from ...trainer.settings.cluster import ClusterConfig
from ...trainer.settings.compose import to_yaml
from .freeze import OWN

_SCRIPT = """\
#!/bin/bash
{directives}
set -e
cd {folder}
ulimit -n hard
{exports}

# Myelin's code as it was when this script was written.
code={code}
if [[ ! -d $code ]]; then
    echo "myelin: error: $HOSTNAME cannot see $code. Put MYELIN_CACHE on a shared file system." >&2
    exit 2
fi
export PYTHONPATH=$code${{PYTHONPATH:+:$PYTHONPATH}}

exec {python} -u -m myelin.scripts.cluster {role} <<'SETTINGS'
{settings}SETTINGS
"""
_OURS = {  # sbatch options that the job depends on, and what to use in their place
    "--nodes": "Use cluster.nodes.",
    "--time": "Use cluster.time.",
    "--signal": "Use cluster.notice.",
    **dict.fromkeys(["--ntasks", "--ntasks-per-node"], "Use cluster.ranks_per_node."),
    **dict.fromkeys(["--output", "--error", "--open-mode"], "Logs go to run.dir."),
    **dict.fromkeys(["--array", "--chdir", "--no-requeue", "--wrap"], "Leave it out."),
}
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")


def training_script(config: Config, code: Path) -> str:
    cluster = config.cluster
    _check_time(cluster)
    options = {
        "job-name": Path(config.recipe).name,
        "nodes": cluster.nodes,
        "ntasks-per-node": 1,
        "partition": cluster.partition,
        "time": cluster.time,
        "signal": f"B:USR1@{cluster.notice}",
    }
    exports = _device_environment(cluster)
    return _script("supervise", config, options, extra_options(cluster), exports, code)


def preparing_script(config: Config, code: Path) -> str:
    cluster = config.cluster
    options = {
        "job-name": f"{Path(config.recipe).name}-prepare",
        "nodes": 1,
        "array": f"0-{cluster.prepare_nodes - 1}",
        "partition": cluster.prepare_partition or cluster.partition,
    }
    # A constraint or a reservation for the accelerators would not hold in another partition.
    extra = [] if cluster.prepare_partition else extra_options(cluster)
    return _script("prepare", config, options, extra, {}, code)


def extra_options(cluster: ClusterConfig) -> list[str]:
    try:
        options = shlex.split(cluster.sbatch)
    except ValueError as error:
        raise UserError(f"cluster.sbatch={cluster.sbatch} cannot be split: {error}.") from None
    for option in options:
        name = option.partition("=")[0]
        if not name.startswith("--"):
            raise UserError(f"cluster.sbatch holds '{option}'. Write each option as --name=value.")
        if name in _OURS:
            raise UserError(f"cluster.sbatch cannot set {name}. {_OURS[name]}")
    return options


def literal_path(path: Path) -> str:
    """For `--output`, which expands `%j` and the like."""
    if "\\" in str(path):
        raise UserError(f"Slurm cannot write logs under {path}. Use a run.dir without a backslash.")
    return str(path).replace("%", "%%")


def _script(
    role: str,
    config: Config,
    options: dict[str, str | int | None],
    extra: list[str],
    exports: dict[str, str],
    code: Path,
) -> str:
    options = options | {"account": config.cluster.account, "mem": 0, "open-mode": "append"}
    exports = {"MYELIN_CACHE": str(cache_root()), "MYELIN_OWN_CODE": str(code / OWN)} | exports
    words = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return _SCRIPT.format(
        directives="\n".join(map(_directive, [*words, "--exclusive", "--requeue", *extra])),
        folder=shlex.quote(str(Path.cwd())),
        exports="\n".join(f"export {name}={shlex.quote(text)}" for name, text in exports.items()),
        code=shlex.quote(str(code)),
        python=shlex.quote(sys.executable),
        role=role,
        settings=to_yaml(config),  # indents all text, so no line of it can end the document
    )


def _directive(option: str) -> str:
    if not option.isprintable():  # what followed a line break would run as shell
        raise UserError(f"The sbatch option {option!r} holds a control character. Remove it.")
    # sbatch reads quotes as a shell does, but takes a backslash as an escape even inside them.
    return "#SBATCH " + shlex.quote(option.replace("\\", "\\\\"))


def _device_environment(cluster: ClusterConfig) -> dict[str, str]:
    """Naming the provider and the network turns a fallback to TCP into an error."""
    _, instance = expected_device("auto", cluster.instance)
    if not instance:
        return {}
    if instance.chip.device == "neuron":
        efa = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
        return efa if instance.efa_gbit_per_s else {}  # a pipeline uses EFA even on one node
    efa = {"FI_PROVIDER": "efa", "FI_EFA_USE_HUGE_PAGE": "0", "NCCL_NET": "AWS Libfabric"}
    compiled = {"TORCHINDUCTOR_CACHE_DIR": str(cache_root() / "inductor")}
    return compiled | (efa if cluster.nodes > 1 else {})


def _check_time(cluster: ClusterConfig) -> None:
    if cluster.time is None or cluster.time.upper() in ("0", "INFINITE", "UNLIMITED"):
        return
    match = _TIME.fullmatch(cluster.time)
    # YAML reads an unquoted 12:00:00 as the number 43200, which sbatch would take as minutes.
    if not match or (cluster.time.isdigit() and int(cluster.time) >= 3600):
        raise UserError(
            f"cluster.time={cluster.time} is not clear. Write HOURS:MINUTES:SECONDS or "
            "DAYS-HOURS, and quote it in a recipe."
        )
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))
    if seconds <= cluster.notice:
        raise UserError(
            f"cluster.time={cluster.time} is {seconds} s, and the job saves {cluster.notice} s "
            "before its end, so it would never train. Raise it, or lower cluster.notice."
        )
