"""Wraps a module's method in place, so that its parameters keep their names."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn


def wrap_forward(
    module: nn.Module, wrapper: Callable[..., Any], *bound: Any, method: str = "forward"
) -> None:
    """Calls become `wrapper(*bound, forward, *arguments)`. Later wrappers are outer ones."""
    wrappers = module.__dict__.setdefault("_wrappers", {})
    if method not in wrappers:
        module.__class__ = _with_wrappers(type(module), method)
    wrappers[method] = (*wrappers.get(method, ()), partial(wrapper, *bound))


@cache  # by class: the compiler takes a method set on the instance as a reason to compile anew
def _with_wrappers(base: Any, method: str) -> type:
    inner = getattr(base, method)

    def wrapped(module: Any, *arguments: Any, **named: Any) -> Any:
        call = partial(inner, module)
        for wrapper in module._wrappers[method]:
            call = partial(wrapper, call)
        return call(*arguments, **named)

    return type(base.__name__, (base,), {method: wrapped})
