"""The training loop."""

import time
from itertools import chain

from .control.non_finite import Results
from .control.stop import TIME_LIMIT
from .job import Job
from .optim.schedule import lr_factor
from .reporting.console import duration, log, progress_bar
from .reporting.profiling import Profiler
from .reporting.records import Metrics
from .step import Share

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
    results, profiler = Results(config.train.max_non_finite, config.run_dir), Profiler(job, runs)
    first, last, stop = runs[0][0], runs[-1][-1], ""
    meter.start()
    with progress_bar(status.step, last, job.world.is_main) as show_progress:
        for step, share in zip(chain(*runs), shares, strict=True):
            lr = config.optimizer.lr * lr_factor(config.schedule, step, steps)
            if not status.step:
                job.step.calibrate(share)
            profiler.before(step)
            results.add(step, job.step(share, lr))
            passed = range(status.step + 1, step + 1)  # this step, and any skipped before it
            status.step = step
            meter.count_step()
            job.watchdog.beat()
            profiler.after(step)
            show_progress(step)
            if step == first:
                _compile_the_rest(job, share, results)
            stop = job.stop.agree(save_failed=bool(job.checkpoints.error))
            if step == last:
                stop = _STOP_AT if config.train.stop_at else _THE_END
            late_request = _log_and_evaluate(job, results, passed, lr, is_last=bool(stop))
            stop = stop or late_request
            _save_if_due(job, results, passed, stop)
            if stop:
                break
    if job.checkpoints.is_in_use:
        with job.aside("saving"):
            job.checkpoints.wait()
    status.end(steps, stop)
    with job.watchdog.patient():
        job.report.end(status)


def _compile_the_rest(job: Job, share: Share, results: Results) -> None:
    """Does once what later steps will do between them, so that nothing compiles after this."""
    if compiles := job.report.compiles:
        with job.aside("compiling"):
            if job.data.held_out and job.config.eval.every:
                job.step.evaluate(share)  # without gradients, it has graphs of its own
            results.read()
            compiles.end_warm_up()


def _log_and_evaluate(job: Job, results: Results, passed: range, lr: float, is_last: bool) -> str:
    """Returns any request to stop that cut the evaluation short."""
    config, report, step, stop = job.config, job.report, passed[-1], ""
    is_first_or_final = step in (1, config.train.steps)
    evaluates = job.data.held_out and _is_due(passed, config.eval.every, is_first_or_final)
    if evaluates or is_last or _is_due(passed, config.log.every, step == 1):
        with report.meter.paused("logging"):
            metrics = report.measure(step, *results.read(), lr)
        if evaluates:
            with report.meter.paused("evaluating"):
                stop = _evaluate(job, metrics)
        with report.meter.paused("logging"):
            report.record(metrics)
    return stop


def _evaluate(job: Job, metrics: Metrics) -> str:
    """Adds the mean loss over every held-out target, taken in batches of the training shape."""
    assert job.data.held_out
    size, capacity, loss, count = job.data.held_out_size, job.loader.capacity, 0.0, 0.0
    batches = [range(start, min(start + capacity, size)) for start in range(0, size, capacity)]
    started = time.monotonic()
    for done, share in enumerate(job.loader.shares(job.data.held_out, batches)):
        if done == 1 and (seconds := (time.monotonic() - started) * len(batches)) > 30:
            log.info(f"Evaluating {size:,} held-out sequences, for about {duration(seconds)}.")
        if stop := job.stop.agree(save_failed=False):  # a kill may follow, so save instead
            return stop
        summed, targets = job.step.evaluate(share).tolist()
        loss, count = loss + summed, count + targets
        job.watchdog.beat(steps=0)
    metrics["eval_loss"] = loss / count
    return ""


def _save_if_due(job: Job, results: Results, passed: range, stop: str) -> None:
    is_milestone = _is_due(passed, job.config.checkpoint.keep_every)
    is_planned = is_milestone or stop in (_STOP_AT, TIME_LIMIT)  # saved even if `every` is 0
    if is_planned or _is_due(passed, job.config.checkpoint.every, bool(stop)):
        with job.aside("saving"):
            results.read()  # a run that has diverged must not replace good checkpoints
            job.checkpoints.save(passed[-1], is_milestone)


def _is_due(passed: range, every: int | None, also: bool = False) -> bool:
    """Whether a multiple of `every` was just passed. `every=0` turns a thing off altogether."""
    return bool(every) and (also or passed[-1] // every * every in passed)
