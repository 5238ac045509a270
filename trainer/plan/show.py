"""A plan or a search, as plain data for `--json` and as text made from that data."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ...common.units import GIB
from ..config import Config
from ..reporting.console import count, duration
from ..setup import Setup
from .planner import Plan
from .rules import RULES
from .search import Option
from .speed import Speed
from .target import Target

Document = dict[str, Any]


def plan_document(plan: Plan, price: float | None = None) -> Document:
    """Sizes are bytes for one rank. `price` is that of one node for an hour."""
    setup, trace = plan.setup, plan.trace
    return _header(plan.config, plan.target) | {
        "passes": not plan.problems,
        "model": plan.model.description,
        "parameters": plan.model.parameter_count(),
        "setup": setup and _setup(setup),
        "memory": trace
        and {
            "rank": trace.rank,
            "peak": trace.peak,
            "by_kind": trace.memory,
            "peak_with_masked_attention": plan.masked_peak,
        },
        "collectives": [asdict(traffic) for traffic in trace.traffic] if trace else [],
        "graphs": [asdict(graph) for graph in trace.graphs] if trace else [],
        "eager_signatures": trace and trace.eager_signatures,
        "estimate": plan.speed and _estimate(plan.config, plan.target, plan.speed, price),
        "refusals": plan.refusals,
        "breaches": [asdict(breach) for breach in plan.breaches],
        "warnings": plan.warnings,
    }


def search_document(
    config: Config, target: Target, options: Sequence[Option], price: float | None = None
) -> Document:
    rows = [
        {
            "overrides": option.overrides,
            "setup": _setup(option.setup),
            "estimate": _estimate(config, target, option.speed, price),
            "warning": option.warning,
        }
        for option in options
    ]
    return _header(config, target) | {"passes": bool(options), "options": rows}


def _header(config: Config, target: Target) -> Document:
    return {
        "recipe": config.recipe,
        "cluster": str(target),
        "device": target.backend.name,
        "ranks": target.ranks,
        "memory_per_rank": target.memory_bytes,
    }


def _setup(setup: Setup) -> Document:
    execution = setup.execution
    return {
        "layout": str(setup.layout),
        "degrees": asdict(setup.layout),
        "precision": setup.precision,
        "compile": bool(execution.compile),
        "traced": execution.traced,
        "recompute": execution.recompute,
        "recompute_share": execution.recompute_share,
        "reshard": execution.reshard,
        "micro_batch": setup.micro_batch,
        "accumulation": setup.accumulation,
        "quick_memory_estimate": round(setup.memory.total),
    }


def _estimate(config: Config, target: Target, speed: Speed, price: float | None) -> Document:
    # The number of steps in an epoch is known only once the data is read.
    run = None if config.train.epochs else speed.step_s * config.train.steps
    per_second = price and price * target.nodes / 3600
    return asdict(speed) | {
        "run_s": run,
        "step_cost": per_second and per_second * speed.step_s,
        "run_cost": per_second and run and per_second * run,
    }


def as_text(plan: Plan, price: float | None = None) -> str:
    document = plan_document(plan, price)
    setup, memory, estimate = document["setup"], document["memory"], document["estimate"]
    rows = [("model", f"{document['model']}; {count(document['parameters'])} parameters")]
    if setup:
        rows += [
            ("layout", f"{setup['layout']}: legal"),
            ("step", _step(setup)),
        ]
    sections = [_title(document), _table(rows)]
    if memory:
        sections += [_memory(document), _collectives(document), _graphs(document)]
    if estimate:
        sections.append(_time(document))
    sections += [f"warning: {warning}" for warning in plan.warnings]
    sections += [f"problem: {refusal}" for refusal in plan.refusals]
    for rule in dict.fromkeys(breach.rule for breach in plan.breaches):
        found = [b for b in plan.breaches if b.rule == rule]
        lines = [f"  {b.source}: {b.message}" if b.source else f"  {b.message}" for b in found]
        sections.append("\n".join([f"breach of '{rule}': {RULES[rule]}", *lines]))
    problems = len(plan.problems)
    verdict = f"FAILS, with {problems} problem{'s' * (problems > 1)}."
    sections.append(verdict if problems else "PASSES: it fits, is legal and breaches no rule.")
    return "\n\n".join(filter(None, sections))


def search_as_text(document: Document) -> str:
    if not document["options"]:
        return f"{_title(document)}\n\nNothing fits. Use more nodes or a shorter data.seq_len."
    rows = [("", "layout", "recompute", "micro-batch", "GiB", "step", "MFU", "run cost")]
    for number, option in enumerate(document["options"], 1):
        setup, estimate = option["setup"], option["estimate"]
        rows.append(
            (
                str(number),
                setup["layout"] + " *" * bool(option["warning"]),
                _recompute(setup),
                f"{setup['accumulation']} x {setup['micro_batch']}",
                f"{setup['quick_memory_estimate'] / GIB:.1f}",
                f"{estimate['step_s']:.3g} s",
                f"{estimate['mfu']:.1%}",
                f"{estimate['run_cost']:,.0f}" if estimate["run_cost"] else "",
            )
        )
    options = document["options"]
    overrides = [(str(n), " ".join(option["overrides"])) for n, option in enumerate(options, 1)]
    sections = [
        _title(document),
        f"Estimates, not measurements: {_assumptions(options[0]['estimate'])}",
        _table([row if rows[1][-1] else row[:-1] for row in rows]),
        "* a mesh of which AWS has published no check" * any(o["warning"] for o in options),
        f"To trace one, or to train it, add its settings:\n{_table(overrides)}",
    ]
    return "\n\n".join(filter(None, sections))


def _title(document: Document) -> str:
    ranks, capacity = document["ranks"], document["memory_per_rank"] / GIB
    return (
        f"{document['recipe']} on {document['cluster']}: "
        f"{ranks:,} rank{'s' * (ranks > 1)} of {capacity:.3g} GiB"
    )


def _step(setup: Document) -> str:
    mode = "traced" if setup["traced"] else "compiled" if setup["compile"] else "eager"
    return (
        f"{setup['accumulation']} x {setup['micro_batch']} sequences a rank; "
        f"{setup['precision']}, {mode}; recompute {_recompute(setup)}"
        + "; weights resharded after use"
        * setup["reshard"]
    )


def _recompute(setup: Document) -> str:
    share = setup["recompute_share"]
    return setup["recompute"] + f" in {share:.0%} of blocks" * (share < 1)


def _memory(document: Document) -> str:
    memory, capacity = document["memory"], document["memory_per_rank"]
    rows = [(kind, _size(size), "") for kind, size in memory["by_kind"].items()]
    peaks = {"peak": memory["peak"], "with masked attention": memory["peak_with_masked_attention"]}
    rows += [
        (name, _size(peak), f"{peak / capacity:.0%} of the rank's")
        for name, peak in peaks.items()
        if peak
    ]
    return f"Memory of rank {memory['rank']} at its peak, traced:\n{_table(rows, right=1)}"


def _collectives(document: Document) -> str:
    rows, by_link = [], {}
    for row in document["collectives"]:
        by_link[row["link"]] = by_link.get(row["link"], 0) + row["bytes"]
        name = f"{row['axis']} {row['kind']}"
        rows.append((name, _size(row["bytes"]), f"{row['link']}, {row['calls']:,} x"))
    rows += [(f"total {link}", _size(size), "") for link, size in by_link.items()]
    return f"Sent by that rank in a step:\n{_table(rows, right=1)}" if rows else ""


def _graphs(document: Document) -> str:
    rows = [
        (
            f"{graph['name']}, {graph['direction']}",
            f"{graph['operators']:,} operators"
            + f", {graph['collectives']} of them collective" * bool(graph["collectives"]),
        )
        for graph in document["graphs"]
    ]
    if document["device"] == "neuron":
        rows.append(("eager operators", f"{document['eager_signatures']:,} distinct calls"))
    return f"To compile:\n{_table(rows)}" if rows else ""


def _time(document: Document) -> str:
    estimate = document["estimate"]
    parts = {"compute": "compute_s", "sending": "communication_s", "idle": "pipeline_idle_s"}
    spent = ", ".join(f"{name} {estimate[key]:.3g}" for name, key in parts.items() if estimate[key])
    rows = [
        ("step", f"{estimate['step_s']:.3g} s ({spent})"),
        ("speed", f"{estimate['tokens_per_s']:,.0f} tokens/s, MFU {estimate['mfu']:.1%}"),
    ]
    if document["device"] == "neuron":
        rows.append(("", "AWS has published 16.5% MFU, for an 8B model in eager mode on Trn2"))
    if run := estimate["run_s"]:
        rows.append(("run", f"{run / 86400:.3g} days" if run > 86400 else duration(round(run))))
    if estimate["step_cost"]:
        whole = f", {estimate['run_cost']:,.0f} for the run" if estimate["run_cost"] else ""
        rows.append(("cost", f"{estimate['step_cost']:.3g} a step{whole}"))
    return f"Time, an estimate and not a measurement: {_assumptions(estimate)}\n{_table(rows)}"


def _assumptions(estimate: Document) -> str:
    return f"compute at {estimate['efficiency']:.0%} of peak, nothing overlapped."


def _size(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{size:.0f} B  "


def _table(rows: Sequence[Sequence[str]], right: int | None = None) -> str:
    """The column `right` is aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (
            cell.rjust(widths[i]) if i == right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        )
        for row in rows
    )
    return "\n".join(("  " + "  ".join(cells)).rstrip() for cells in aligned)
