"""What a run says about itself: at the start, at each logged step, and at the end."""

import shlex
import textwrap
import time
from collections.abc import Callable

import psutil

from ...common.units import GIB
from ...data.samples import Data
from ..backends.base import Backend
from ..config import Config
from ..control.status import Status
from ..setup import Setup
from ..world import World
from . import console
from .boards import check_boards
from .compile_watch import CompileWatch
from .meter import Meter
from .records import Metrics, Records


class Report:
    def __init__(self, config: Config, setup: Setup, backend: Backend, world: World) -> None:
        """Call before the model is split, while it can still count its whole self."""
        self.config, self.setup, self.backend, self.world = config, setup, backend, world
        check_boards(config)
        self.parameters = setup.model.parameter_count()
        self.flops_per_token = setup.model.flops_per_token()
        self.tokens_per_step = config.train.global_batch * setup.tokens_per_sample
        self.meter = Meter(backend.synchronize, config.log.untimed_steps)
        self.records: Records | None = None
        does_compile = setup.execution.compile or backend.compiles_each_op
        self.compiles = CompileWatch(backend, world) if does_compile else None
        # Each adds metrics to a logged step.
        self.probes: list[Callable[[], Metrics]] = [self.compiles.probe] if self.compiles else []

    def begin(self, data: Data, step: int) -> None:
        config, setup, train = self.config, self.setup, self.config.train
        self.start_up_seconds = time.time() - psutil.Process().create_time()
        if self.world.is_main:
            self.records = Records(config, step)
        samples = train.steps * train.global_batch
        epochs = (
            f"; {train.epochs or samples / size:.3g} epochs" if (size := data.epoch_size) else ""
        )
        slots = setup.micro_batch * setup.accumulation * setup.layout.data_ranks
        padding = f", padded to {slots}" if slots > train.global_batch else ""
        console.show_table(
            {
                "recipe": config.recipe,
                "model": f"{setup.model.description}; {console.count(self.parameters)} parameters",
                "data": data.description + epochs,
                "device": f"{self.world.size} x {self.backend.describe()}; {setup.precision}, "
                + ("compiled" if setup.execution.compile else "eager"),
                "layout": f"{setup.layout}; recompute {setup.execution.recompute}",
                "batch": f"{self.tokens_per_step:,} tokens a step: {train.global_batch:,} x "
                f"{setup.tokens_per_sample:,}{padding}; {setup.accumulation} x "
                f"{setup.micro_batch} a rank",
                "training": f"{train.steps:,} steps of {config.optimizer.name}, lr "
                f"{config.optimizer.lr:g}, {config.schedule.name}"
                + (f"; resuming after step {step:,}" if step else ""),
                "folder": str(config.run_dir),
            }
        )

    def log(self, step: int, loss: float, grad_norm: float, lr: float, extra: Metrics) -> None:
        steps_per_s = self.meter.take_recent().steps_per_s
        metrics = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr}
        metrics |= self._speed(steps_per_s)
        metrics["memory_gib"] = max(self.world.gather(self.backend.peak_memory_bytes())) / GIB
        for probe in self.probes:
            metrics |= probe()
        metrics |= extra
        console.show_metrics(metrics, self.config.train.steps)
        if self.records:
            self.records.write(metrics)

    def end(self, status: Status) -> None:
        rows, meter, step = {}, self.meter, status.step
        folder = shlex.quote(str(self.config.run_dir))
        can_speak = status.saved_step == step and not self.config.data.synthetic
        if can_speak and step == self.config.train.steps:
            self._show_sample(step)
        history = self.records.history if self.records else []
        evaluated = [(row["eval_loss"], row["step"]) for row in history if row.get("eval_loss")]
        if evaluated:
            rows["best held-out loss"] = "{:.4f}, at step {:,}".format(*min(evaluated))
        spent = {"start-up": self.start_up_seconds, "warm-up": meter.warmup.seconds}
        spent |= {"training": meter.steady.seconds} | meter.pauses
        rows["time"] = ", ".join(f"{name} {console.duration(s)}" for name, s in spent.items())
        span = meter.steady if meter.steady.steps else meter.warmup
        if lost := self.records and self.records.steps_lost:
            again = console.duration(lost / span.steps_per_s)
            rows["lost to the restart"] = f"at least {lost:,} steps after the checkpoint, {again}"
        rows["curves"] = f"tensorboard --logdir {folder}"
        if step < self.config.train.steps and status.saved_step:
            rows["next"] = "the same command, without any train.stop_at, resumes the run"
        elif can_speak:
            rows["next"] = f"myelin generate {folder} --prompt TEXT, or myelin export {folder} OUT"
        console.show_table(rows)

        speed = self._speed(span.steps_per_s)
        ending = "Finished" if step == self.config.train.steps else f"Stopped ({status.reason})"
        mfu = f", MFU {speed['mfu']:.1%}" if speed["mfu"] is not None else ""
        console.log.info(
            f"{ending} at step {step:,}. Over {span.steps:,} timed steps: "
            f"{speed['tokens_per_s']:,.0f} tokens/s{mfu}, "
            f"{console.rate(span.steps_per_s)} train-steps/s"
        )

    def _show_sample(self, step: int) -> None:
        from .sample import MOST_PARAMETERS, sample_text

        is_native = self.setup.model.blueprint.implementation == "native"
        if self.records and is_native and self.parameters <= MOST_PARAMETERS:
            text = sample_text(self.config)
            console.log.info("\nA sample:\n" + textwrap.indent(text, "  | ", lambda _: True))
            self.records.boards.add_text("sample", text, step)

    def close(self) -> None:
        if self.records:
            self.records.close()

    def _speed(self, steps_per_s: float) -> Metrics:
        tokens_per_s = steps_per_s * self.tokens_per_step
        peak = self.backend.peak_flops()
        mfu = tokens_per_s * self.flops_per_token / (peak * self.world.size) if peak else None
        return {"steps_per_s": steps_per_s, "tokens_per_s": tokens_per_s, "mfu": mfu}
