"""Results as a person reads them. Free of torch."""

from ..reporting.console import rate
from .timing import Result

_UNITS = {
    "steps_per_s": "train-steps/s",
    "tokens_per_s": "tokens/s",
    "gb_per_s": "GB/s",
    "bus_gb_per_s": "GB/s (bus)",
    "calls_per_s": "calls/s",
    "tflop_per_s": "TFLOP/s",
    "mfu": "MFU",
}


def result_lines(result: Result) -> list[str]:
    ranks = f"; {result['ranks']} ranks" if result["ranks"] > 1 else ""
    rows = []
    for name, values in result["rates"].items():
        show = "{:.1%}".format if name == "mfu" else rate
        spread = f"({show(values['min'])} to {show(values['max'])})"
        rows.append([show(values["median"]), _UNITS[name], spread])
    if "memory_gib" in result:
        rows.append([f"{result['memory_gib']:.2f}", "GiB", "at the peak"])
        rows.append(
            [f"{result['first_step_s']:.2f}", "s", "for the first step, with any compiling"]
        )
    title = f"{result['workload']}: {result['description']}{ranks}"
    return [title, *(f"  {value:>12} {unit:<14}{note}".rstrip() for value, unit, note in rows)]


def heading(hardware: dict[str, str], versions: dict[str, str], windows: int) -> list[str]:
    return [
        "; ".join(hardware.values()),
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        f"Median of {windows} windows (slowest to fastest)",
    ]
