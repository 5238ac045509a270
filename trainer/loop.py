"""The training loop."""

from .console import log, progress_bar
from .job import Job
from .optim.schedule import lr_factor


def train(job: Job) -> None:
    config, outcome, meter = job.config, job.outcome, job.report.meter
    steps, batch = config.train.steps, config.train.global_batch
    first, last = outcome.step + 1, min(config.train.stop_at or steps, steps)
    outcome.state = "finished" if max(outcome.step, last) >= steps else "stopped"
    if first > last:
        log.info(f"Nothing to do: this run has already {outcome.state} at step {outcome.step:,}.")
        return

    numbers = range(first, last + 1)
    shares = job.loader.shares(job.data.train, (range((k - 1) * batch, k * batch) for k in numbers))
    meter.start()
    with progress_bar(outcome.step, last, job.world.is_main) as advance:
        for step, share in zip(numbers, shares, strict=True):
            lr = config.optimizer.lr * lr_factor(config.schedule, step, steps)
            result = job.step(share, lr)
            outcome.step = step
            meter.count_step()
            advance()

            is_last, extra = step == last, {}
            if job.data.held_out and _is_due(step, config.eval.every, step in (1, steps)):
                with meter.paused("evaluating"):
                    extra["eval_loss"] = held_out_loss(job)
            if extra or is_last or _is_due(step, config.log.every, step == 1):
                with meter.paused("logging"):
                    loss, grad_norm = result.tolist()
                    job.report.log(step, loss, grad_norm, lr, extra)
            if step == config.train.stop_at or _is_due(step, config.checkpoint.every, is_last):
                with meter.paused("saving"):
                    job.checkpoints.save(step, job.step.state())
    job.checkpoints.wait()
    job.report.end(outcome.step, "train.stop_at")


def held_out_loss(job: Job) -> float:
    """The mean over every held-out target, in batches of the training shape."""
    assert job.data.held_out
    size, capacity = job.data.held_out_size, job.loader.capacity
    batches = (range(start, min(start + capacity, size)) for start in range(0, size, capacity))
    totals = [job.step.evaluate(share) for share in job.loader.shares(job.data.held_out, batches)]
    losses, counts = zip(*(total.tolist() for total in totals), strict=True)
    return sum(losses) / sum(counts)


def _is_due(step: int, every: int | None, also: bool) -> bool:
    """`every=0` turns a thing off altogether."""
    return bool(every) and (also or step % every == 0)
