"""Wraps a module's `forward` in place, so that its parameters keep their names."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *bound: Any) -> None:
    """Calls become `wrapper(*bound, forward, *arguments)`. Later wrappers are outer ones."""
    if "_wrappers" not in module.__dict__:
        module.__class__ = _with_wrappers(type(module))
    module.__dict__["_wrappers"] = (*module.__dict__.get("_wrappers", ()), partial(wrapper, *bound))


@cache  # by class: the compiler takes a `forward` set on the instance as a reason to compile anew
def _with_wrappers(base: Any) -> type:
    def forward(module: Any, *arguments: Any, **named: Any) -> Any:
        call = partial(base.forward, module)
        for wrapper in module._wrappers:
            call = partial(wrapper, call)
        return call(*arguments, **named)

    return type(base.__name__, (base,), {"forward": forward})
