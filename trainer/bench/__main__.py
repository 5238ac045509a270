"""A rank that `myelin bench` started. Rank 0 replaces the request in the file with its report."""

import json
import sys
from pathlib import Path

from ..backends.choice import choose_backend
from ..control.exits import exit_now, reporting_mistakes
from ..world import World
from .request import Request

with reporting_mistakes():
    file, world = Path(sys.argv[1]), World.from_environment()
    request = Request(**json.loads(file.read_bytes()))
    backend = choose_backend(request.config().device)

    from .measure import measure

    report = measure(request, backend, world)
    if world.is_main:
        file.write_text(json.dumps(report))
    exit_now(0)
