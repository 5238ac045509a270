"""Tensors that are read a region at a time, so that no rank need hold a whole model."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from ...common.errors import UserError

Region = tuple[slice, ...]
_QUANTIZED = ("F8", "F4", "I8")


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[Region], Tensor]  # takes a slice with both bounds for every dimension

    def whole(self) -> Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def first_row(self) -> Tensor:
        last = len(self.shape) - 1
        return self.read(tuple(slice(0, n if i == last else 1) for i, n in enumerate(self.shape)))

    @staticmethod
    def computed(shape: Iterable[int], make: Callable[[], Tensor]) -> "Stored":
        """For a tensor that can only be had whole."""
        return Stored(tuple(shape), lambda region: make()[region])


Weights = dict[str, Stored]


def open_safetensors(files: Iterable[Path]) -> Weights:
    from safetensors import SafetensorError, safe_open

    def read(file: Path, name: str, region: Region) -> Tensor:
        # Opened each time and copied out, so that the file's mapped pages do not pile up.
        with safe_open(file, "pt") as opened:
            return (opened.get_slice(name)[region] if region else opened.get_tensor(name)).clone()

    weights = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    part = opened.get_slice(name)
                    if part.get_dtype().startswith(_QUANTIZED):
                        raise UserError(f"{file} is quantized. Use a 16 or 32-bit copy.")
                    weights[name] = Stored(tuple(part.get_shape()), partial(read, file, name))
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{file} is not a whole safetensors file ({error}). Fetch it again; a git clone "
                "needs `git lfs pull`."
            ) from error
    return weights


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers. One that is tied keeps only its first name."""
    first: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    return {name: t for name, t in state.items() if first.setdefault(id(t), name) == name}


def block_of(name: str) -> str:
    """`model.layers.3.` for a tensor under it, and "" for one under no numbered part."""
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""


def check_fit(weights: Weights, model: nn.Module, source: str) -> None:
    """A tensor that is left over is as wrong as one that is missing."""
    wanted = tensors_of(model)
    faults = [f"{name} is missing" for name in wanted if name not in weights]
    for name, stored in weights.items():
        if name not in wanted:
            faults.append(f"{name} has no place in the model")
        elif stored.shape != tuple(wanted[name].shape):
            faults.append(f"{name} is {list(stored.shape)}, not {list(wanted[name].shape)}")
    if faults:
        more = f" (and {len(faults) - 3} more)" if len(faults) > 3 else ""
        raise UserError(
            f"The weights in {source} do not fit the model's config: {'; '.join(faults[:3])}"
            f"{more}. Use the config that they were saved with."
        )
