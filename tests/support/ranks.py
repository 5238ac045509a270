"""Runs test code as the ranks of a job. Forking from a server that has torch loaded is quick."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
STANDIN = ROOT / "tests/standin"

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "hydra", "pytest"]
)
_reserved = []


@dataclass
class Finished:
    code: int
    output: str  # stdout and stderr of all ranks
    results: list  # by rank; None where a rank returned nothing


def free_port():
    """Stays bound but not listening: rank 0 can take the port, and no other test is given it."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    _reserved.append(reserved)
    if len(_reserved) > 16:
        _reserved.pop(0).close()
    return reserved.getsockname()[1]


def launch(count, function, *args, env=None, standin=False, timeout=600):
    """Calls `function(*args)` in `count` processes, with the environment that torchrun gives."""
    shared = {**os.environ, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared |= {"STANDIN_DEVICES": count} | (env or {})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            _forks.Process(
                target=_rank,
                args=(shared | {"RANK": i, "LOCAL_RANK": i}, folder, standin, function, args),
            )
            for i in range(count)
        ]
        for rank in ranks:
            rank.start()
        code = _wait(ranks, time.monotonic() + timeout)
        files = [folder / str(i) for i in range(count)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        return Finished(code, (folder / "output").read_text(), results)


def run_ranks(count, function, *args, **options):
    """What each rank returned."""
    finished = launch(count, function, *args, **options)
    assert finished.code == 0, finished.output
    return finished.results


def myelin(*words, ranks=1, check=True, **options):
    """The `myelin` command, as each of `ranks` ranks."""
    finished = launch(ranks, _command, [str(word) for word in words], **options)
    assert not check or finished.code == 0, finished.output
    return finished


def _command(words):
    from myelin.scripts.cli import main

    main(words)


def _wait(ranks, deadline):
    try:
        while time.monotonic() < deadline:
            codes = [rank.exitcode for rank in ranks]
            if any(codes) or None not in codes:
                return next(filter(None, codes), 0)
            time.sleep(0.02)
        return -1
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _rank(env, folder, standin, function, args):
    import torch

    os.environ.clear()
    os.environ.update({name: str(value) for name, value in env.items()})
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    torch.set_num_threads(1)
    code = 0
    try:
        if standin:
            sys.path.insert(0, str(STANDIN))
            import torch_neuronx

            torch_neuronx.autoload()
        result = function(*args)
        (folder / str(env["RANK"])).write_bytes(pickle.dumps(result))
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.zeros(1))  # leave together
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
