"""What a run says about itself: at the start, at each logged step, and at the end."""

import shlex
import textwrap
from collections.abc import Callable
from importlib.util import find_spec

from ...common.errors import UserError
from ...common.units import GIB
from ...data.samples import Data
from ..backends.base import Backend
from ..config import Config
from ..control.status import Status
from ..setup import Setup
from ..world import World
from . import console
from .compile_watch import CompileWatch
from .meter import TRAINING, WARM_UP, Meter
from .records import Metrics, Records, curve

_OVERFIT = 1.05  # times the best held-out loss: more than noise


class Report:
    def __init__(self, config: Config, setup: Setup, backend: Backend, world: World) -> None:
        """Call before the model is split, while it can still count its whole self."""
        self.config, self.setup, self.backend, self.world = config, setup, backend, world
        if config.log.wandb and not find_spec("wandb"):
            raise UserError("log.wandb is set, but wandb is missing. Run: pip install '.[wandb]'")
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
        if self.world.is_main:
            self.records = Records(config, step)
        samples, size = train.steps * train.global_batch, data.epoch_size
        epochs = f"; {train.epochs or samples / size:.3g} epochs" if size else ""
        padding = f", padded to {setup.slots}" if setup.slots > train.global_batch else ""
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

    def measure(self, step: int, loss: float, grad_norm: float, lr: float) -> Metrics:
        """Shows a step at once: its evaluation, which `record` shows, may take long."""
        metrics = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr}
        metrics |= self._speed(self.meter.recent_steps_per_s())
        metrics["memory_gib"] = max(self.world.gather(self.backend.peak_memory_bytes())) / GIB
        for probe in self.probes:
            metrics |= probe()
        console.show_metrics(metrics, self.config.train.steps)
        return metrics

    def record(self, metrics: Metrics) -> None:
        if "eval_loss" in metrics:
            console.log.info(f"held-out loss {metrics['eval_loss']:.4f}")
        if self.records:
            self.records.write(metrics)

    def end(self, status: Status) -> None:
        config, meter, step, rows = self.config, self.meter, status.step, {}
        folder, is_finished = shlex.quote(str(config.run_dir)), step == config.train.steps
        can_speak = status.saved_step == step and not config.data.synthetic
        if can_speak and is_finished:
            self._show_sample(step)
        is_evaluated = self.records and not config.data.synthetic
        if is_evaluated and (losses := curve(config.run_dir, "eval_loss")):
            rows["best held-out loss"] = _best(losses)
        rows["time"] = ", ".join(f"{on} {console.duration(s)}" for on, s in meter.seconds.items())
        timed = TRAINING if meter.steps[TRAINING] else WARM_UP
        steps_per_s = meter.steps[timed] / meter.seconds[timed]
        if lost := self.records and self.records.steps_lost:
            again = console.duration(lost / steps_per_s)
            rows["lost to the restart"] = f"at least {lost:,} steps after the checkpoint, {again}"
        rows["curves"] = f"tensorboard --logdir {folder}"
        if not is_finished and status.saved_step:
            rows["next"] = "the same command, without any train.stop_at, resumes the run"
        elif can_speak and ":" in (own := config.model.implementation):
            named = f"--implementation {shlex.quote(own)}"
            rows["next"] = f"myelin generate {folder} {named} --prompt TEXT"
        elif can_speak:
            rows["next"] = f"myelin generate {folder} --prompt TEXT, or myelin export {folder} OUT"
        console.show_table(rows)

        speed = self._speed(steps_per_s)
        ending = "Finished" if is_finished else f"Stopped ({status.reason})"
        mfu = f", MFU {speed['mfu']:.1%}" if speed["mfu"] is not None else ""
        console.log.info(
            f"{ending} at step {step:,}. Over {meter.steps[timed]:,} timed steps: "
            f"{speed['tokens_per_s']:,.0f} tokens/s{mfu}, "
            f"{console.rate(steps_per_s)} train-steps/s"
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


def _best(losses: list[tuple[float, int]]) -> str:
    (best, step), (last, _) = min(losses), losses[-1]
    risen = f"; it has since risen to {last:.4f}, so use fewer steps or more data"
    return f"{best:.4f}, at step {step:,}{risen if last > best * _OVERFIT else ''}"
