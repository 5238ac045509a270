"""The training loop."""

from itertools import chain

from .checkpoint.config import CheckpointConfig
from .control.non_finite import Results
from .control.stop import TIME_LIMIT
from .job import Job
from .optim.schedule import lr_factor
from .reporting.compile_watch import CompileWatch
from .reporting.console import log, progress_bar
from .reporting.profiling import Profiler

_STOP_AT, _THE_END = "train.stop_at", "the end"


def train(job: Job) -> None:
    config, status, meter = job.config, job.status, job.report.meter
    steps, batch = config.train.steps, config.train.global_batch
    if not (runs := config.train.steps_after(status.step)):
        status.end(steps, _STOP_AT)
        log.info(f"Nothing to do: this run has already {status.state} at step {status.step:,}.")
        return

    batches = (range((k - 1) * batch, k * batch) for k in chain(*runs))
    shares = job.loader.shares(job.data.train, batches)
    results = Results(config.train.max_non_finite, config.run_dir)
    compiles, profiler = CompileWatch(job), Profiler(job, runs)
    first, last, stop = runs[0][0], runs[-1][-1], ""
    meter.start()
    with progress_bar(status.step, last, job.world.is_main) as advance:
        for step, share in zip(chain(*runs), shares, strict=True):
            lr = config.optimizer.lr * lr_factor(config.schedule, step, steps)
            profiler.before(step)
            results.add(step, job.step(share, lr))
            passed = range(status.step + 1, step + 1)  # this step, and any skipped before it
            status.step = step
            meter.count_step()
            profiler.after(step)
            if step == first:
                compiles.end_warm_up(share)
            job.watchdog.beat()
            advance()
            stop = job.stop.agree(save_failed=bool(job.checkpoints.error))
            if step == last:
                stop = _STOP_AT if config.train.stop_at else _THE_END
            _evaluate_log_and_save(job, results, passed, lr, stop)
            if stop:
                break
    if job.checkpoints.is_in_use:
        with job.aside("saving"):
            job.checkpoints.wait()
    status.end(steps, stop)
    with job.watchdog.patient():
        job.report.end(status)


def _evaluate_log_and_save(job: Job, results: Results, passed: range, lr: float, stop: str) -> None:
    config, step, extra = job.config, passed[-1], {}
    has_time = stop in ("", _STOP_AT, _THE_END)  # a kill may follow any other request to stop
    is_first_or_last = step in (1, config.train.steps)
    if job.data.held_out and has_time and _is_due(passed, config.eval.every, is_first_or_last):
        with job.aside("evaluating"):
            extra["eval_loss"] = held_out_loss(job)
    if extra or stop or _is_due(passed, config.log.every, step == 1):
        with job.report.meter.paused("logging"):
            job.report.log(step, *results.read(), lr, extra)
    if _is_time_to_save(config.checkpoint, passed, stop):
        with job.aside("saving"):
            results.read()  # a run that has diverged must not replace good checkpoints
            job.checkpoints.save(step, _is_due(passed, config.checkpoint.keep_every))


def held_out_loss(job: Job) -> float:
    """The mean over every held-out target, in batches of the training shape."""
    assert job.data.held_out
    size, capacity = job.data.held_out_size, job.loader.capacity
    batches = (range(start, min(start + capacity, size)) for start in range(0, size, capacity))
    totals = [job.step.evaluate(share) for share in job.loader.shares(job.data.held_out, batches)]
    losses, counts = zip(*(total.tolist() for total in totals), strict=True)
    return sum(losses) / sum(counts)


def _is_time_to_save(config: CheckpointConfig, passed: range, stop: str) -> bool:
    """A planned stop and a milestone are saved even if `every` is 0."""
    is_asked_for = stop in (_STOP_AT, TIME_LIMIT) or _is_due(passed, config.keep_every)
    return is_asked_for or _is_due(passed, config.every, bool(stop))


def _is_due(passed: range, every: int | None, also: bool = False) -> bool:
    """Whether a multiple of `every` was just passed. `every=0` turns a thing off altogether."""
    return bool(every) and (also or passed[-1] // every * every in passed)
