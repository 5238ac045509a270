"""A plan or a search, as plain data for `--json` and as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from ...common.units import GIB
from ..backends.target import Target
from ..config import Config
from ..reporting.console import count, duration
from ..setup import Setup
from .planner import Plan
from .rules import RULES
from .search import Option
from .speed import Speed
from .trace import Trace

Document = dict[str, Any]
_ASSUMED = "compute at {:.0%} of peak, nothing overlapped."


def plan_document(plan: Plan) -> Document:
    """Sizes are bytes for one rank."""
    trace, masked = plan.trace, {"peak_with_masked_attention": plan.masked_peak}
    return _header(plan.config, plan.target, not plan.problems) | {
        "model": plan.model.description,
        "parameters": plan.model.parameter_count(),
        "setup": plan.setup and _setup(plan.setup),
        "memory": trace
        and {"rank": trace.rank, "peak": trace.peak, "by_kind": trace.memory} | masked,
        "collectives": [asdict(traffic) for traffic in trace.traffic] if trace else [],
        "graphs": [asdict(graph) for graph in trace.graphs] if trace else [],
        "eager_signatures": trace and trace.eager_signatures,
        "estimate": plan.speed and asdict(plan.speed),
        "refusals": plan.refusals,
        "breaches": [asdict(breach) for breach in plan.breaches],
        "warnings": plan.warnings,
    }


def search_document(config: Config, target: Target, options: Sequence[Option]) -> Document:
    rows = [
        {
            "overrides": option.overrides,
            "setup": _setup(option.setup),
            "estimate": asdict(option.speed),
            "warning": option.warning,
        }
        for option in options
    ]
    return _header(config, target, bool(options)) | {"options": rows}


def _header(config: Config, target: Target, passes: bool) -> Document:
    return {
        "recipe": config.recipe,
        "cluster": str(target),
        "device": target.backend.name,
        "ranks": target.world.size,
        "memory_per_rank": target.memory_bytes,
        "passes": passes,
    }


def _setup(setup: Setup) -> Document:
    chosen = ("traced", "recompute", "recompute_share", "reshard")
    return {
        "layout": str(setup.layout),
        "degrees": asdict(setup.layout),
        "precision": setup.precision,
        "compile": bool(setup.execution.compile),
        **{name: getattr(setup.execution, name) for name in chosen},
        "micro_batch": setup.micro_batch,
        "accumulation": setup.accumulation,
        "quick_memory_estimate": round(setup.memory.total),
    }


def as_text(plan: Plan) -> str:
    model, setup = plan.model, plan.setup
    rows = [("model", f"{model.description}; {count(model.parameter_count())} parameters")]
    rows += [("layout", f"{setup.layout}: legal"), ("step", _step(setup))] if setup else []
    sections = [_title(plan.config, plan.target), _table(rows)]
    sections += _traced(plan, plan.trace) if plan.trace else []
    sections += [_time(plan.speed, plan.target)] if plan.speed else []
    sections += [f"warning: {warning}" for warning in plan.warnings]
    sections += [f"problem: {refusal}" for refusal in plan.refusals]
    for rule in dict.fromkeys(breach.rule for breach in plan.breaches):
        found = [b for b in plan.breaches if b.rule == rule]
        lines = [f"  {b.source}: {b.message}" if b.source else f"  {b.message}" for b in found]
        sections.append("\n".join([f"breach of '{rule}': {RULES[rule]}", *lines]))
    problems = len(plan.problems)
    verdict = f"FAILS, with {problems} problem{'s' * (problems > 1)}."
    sections.append(verdict if problems else "PASSES: it fits, is legal and breaches no rule.")
    return "\n\n".join(sections)


def search_as_text(config: Config, target: Target, options: Sequence[Option]) -> str:
    if not options:
        return (
            f"{_title(config, target)}\n\nNothing fits. Use more nodes or a shorter data.seq_len."
        )
    cost = "run cost" if options[0].speed.run_cost else ""
    rows = [("", "layout", "recompute", "micro-batch", "GiB", "step", "MFU", cost)]
    rows += [
        (
            str(number),
            str(option.setup.layout) + " *" * bool(option.warning),
            _recompute(option.setup),
            f"{option.setup.accumulation} x {option.setup.micro_batch}",
            f"{option.setup.memory.total / GIB:.1f}",
            f"{option.speed.step_s:.3g} s",
            f"{option.speed.mfu:.1%}",
            f"{option.speed.run_cost:,.0f}" if cost else "",
        )
        for number, option in enumerate(options, 1)
    ]
    overrides = [(str(n), " ".join(option.overrides)) for n, option in enumerate(options, 1)]
    sections = [
        _title(config, target),
        f"Estimates, not measurements: {_ASSUMED.format(options[0].speed.efficiency)}",
        _table(rows),
        "* a mesh of which AWS has published no check" * any(o.warning for o in options),
        f"To trace one, or to train it, add its settings:\n{_table(overrides)}",
    ]
    return "\n\n".join(filter(None, sections))


def _title(config: Config, target: Target) -> str:
    ranks, capacity = target.world.size, target.memory_bytes / GIB
    return f"{config.recipe} on {target}: {ranks:,} rank{'s' * (ranks > 1)} of {capacity:.3g} GiB"


def _step(setup: Setup) -> str:
    execution = setup.execution
    mode = "traced" if execution.traced else "compiled" if execution.compile else "eager"
    resharded = "; weights resharded after use" * execution.reshard
    return (
        f"{setup.accumulation} x {setup.micro_batch} sequences a rank; {setup.precision}, {mode}; "
        f"recompute {_recompute(setup)}{resharded}"
    )


def _recompute(setup: Setup) -> str:
    share = setup.execution.recompute_share
    return setup.execution.recompute + f" in {share:.0%} of blocks" * (share < 1)


def _traced(plan: Plan, trace: Trace) -> Iterator[str]:
    rows = [(kind, _size(size), "") for kind, size in trace.memory.items()]
    for name, peak in ("peak", trace.peak), ("with masked attention", plan.masked_peak):
        if peak:
            rows.append((name, _size(peak), f"{peak / plan.target.memory_bytes:.0%} of the rank's"))
    yield f"Memory of rank {trace.rank} at its peak, traced:\n{_table(rows, right=1)}"

    rows, by_link = [], Counter[str]()
    for sent in trace.traffic:
        by_link[sent.link] += sent.bytes
        rows.append(
            (f"{sent.axis} {sent.kind}", _size(sent.bytes), f"{sent.link}, {sent.calls:,} x")
        )
    if rows := rows + [(f"total {link}", _size(size), "") for link, size in by_link.items()]:
        yield f"Sent by that rank in a step:\n{_table(rows, right=1)}"

    rows = []
    for graph in trace.graphs:
        collective = f", {graph.collectives} of them collective" * bool(graph.collectives)
        rows.append(
            (f"{graph.name}, {graph.direction}", f"{graph.operators:,} operators{collective}")
        )
    if plan.target.backend.compiles_each_op:
        rows.append(("eager operators", f"{trace.eager_signatures:,} distinct calls"))
    if rows:
        yield f"To compile:\n{_table(rows)}"


def _time(speed: Speed, target: Target) -> str:
    parts = {
        "compute": speed.compute_s,
        "sending": speed.communication_s,
        "idle": speed.pipeline_idle_s,
    }
    spent = ", ".join(f"{name} {seconds:.3g}" for name, seconds in parts.items() if seconds)
    rows = [
        ("step", f"{speed.step_s:.3g} s ({spent})"),
        ("speed", f"{speed.tokens_per_s:,.0f} tokens/s, MFU {speed.mfu:.1%}"),
    ]
    if target.is_strict:
        rows.append(("", "AWS has published 16.5% MFU, for an 8B model in eager mode on Trn2"))
    if run := speed.run_s:
        rows.append(("run", f"{run / 86400:,.1f} days" if run > 86400 else duration(round(run))))
    if speed.step_cost:
        whole = f", {speed.run_cost:,.0f} for the run" if speed.run_cost else ""
        rows.append(("cost", f"{speed.step_cost:.3g} a step{whole}"))
    assumed = _ASSUMED.format(speed.efficiency)
    return f"Time, an estimate and not a measurement: {assumed}\n{_table(rows)}"


def _size(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{size:.0f} B  "


def _table(rows: Sequence[Sequence[str]], right: int | None = None) -> str:
    """The column `right` is aligned to the right."""
    widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    line = "".join(f"  {{:{'>' * (i == right)}{width}}}" for i, width in enumerate(widths))
    return "\n".join(line.format(*row).rstrip() for row in rows)
