"""Writes a run's model as a Hugging Face folder, holding one file's worth of it at a time."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...common.errors import UserError
from ...models.decoder import Decoder
from ...models.families import FAMILIES
from ...models.formats.hub import read_json
from ...models.formats.peft import write_peft
from ...models.formats.pretrained import to_disk
from ...models.formats.stored import Stored, Weights, tensors_of
from ...models.general import General
from ...models.shape import spelled_out
from ...models.wrapped import PREFIX, Wrapped
from .loaded import Saved
from .speech import Speech
from .weights import Run

_FILE_BYTES = 2 * 10**9


def rounded(saved: Saved, dtype: torch.dtype) -> Saved:
    """With its parameters in `dtype`. Buffers, such as a router's bias, keep their precision."""

    def cast(stored: Stored) -> Stored:
        return Stored(stored.shape, lambda region: stored.read(region).to(dtype))

    def weights() -> Weights:
        parameters = dict(saved.model.named_parameters())
        return {n: cast(w) if n in parameters else w for n, w in saved.weights().items()}

    return replace(saved, weights=weights)


def export_model(saved: Saved, speech: Speech | None, dtype: torch.dtype, out: Path) -> None:
    with _new_folder(out) as folder:
        _write_weights(rounded(saved, dtype), folder)
        fields = _config(saved, dtype)
        if speech:
            tokens = _write_speech(speech, folder)
            fields |= tokens if "architectures" in fields else {}
        _write_json(folder / "config.json", fields)


def export_adapter(run: Run, speech: Speech | None, out: Path) -> None:
    lora, base = run.checkpoint.config.model.lora, run.record.pretrained
    if not lora.rank:
        raise UserError("This run trained every weight, so it has no adapter. Leave out --adapter.")
    if not (base and run.has_published_base):
        raise UserError(
            "An adapter needs a Hugging Face model to sit on, and this run did not start from "
            "one. Leave out --adapter."
        )
    run.weights()  # refuses a base that has changed
    model, prefix = (run.model.net, PREFIX) if isinstance(run.model, Wrapped) else (run.model, "")
    with _new_folder(out) as folder:
        write_peft(model, lora, base, lambda name: run.trained(prefix + name), folder)
        if speech:
            _write_speech(speech, folder)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """The folder gets its name only once it is whole."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} is already in use. Name a new or empty folder.")
    draft = out.with_name(f".{out.name}.{uuid.uuid4().hex}")
    try:
        draft.mkdir(parents=True)
        yield draft
        for file in draft.glob("*.safetensors"):  # written private, whatever the umask
            file.chmod(draft.stat().st_mode & 0o666)
        draft.replace(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{out} could not be written: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_weights(saved: Saved, folder: Path) -> None:
    names: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / str(len(names)), {"format": "pt"})
        names.append(list(held))
        held.clear()

    for tensors in _by_block(saved):
        size = sum(tensor.nbytes for tensor in tensors.values())
        if held and size + sum(tensor.nbytes for tensor in held.values()) > _FILE_BYTES:
            flush()
        held |= tensors
        total += size
    flush()

    if len(names) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places = {}
    for number, contents in enumerate(names):
        file = f"model-{number + 1:05}-of-{len(names):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        places |= dict.fromkeys(contents, file)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    _write_json(folder / "model.safetensors.index.json", index)


def _by_block(saved: Saved) -> Iterator[dict[str, Tensor]]:
    """The tensors of each block together, and each other one alone, as files name them."""
    model, weights = saved.model, saved.weights()
    block_of = {
        id(tensor): number
        for number, block in enumerate(model.blocks())
        for tensor in tensors_of(block).values()
    }
    for _, group in groupby(tensors_of(model).items(), lambda t: block_of.get(id(t[1]), t[0])):
        on_disk = to_disk(model, {name: weights[name].whole() for name, _ in group})
        # Copied, because safetensors refuses views of one tensor, such as its experts.
        yield {n: t.clone(memory_format=torch.contiguous_format) for n, t in on_disk.items()}


def _config(saved: Saved, dtype: torch.dtype) -> dict[str, Any]:
    model, fields = saved.model, dict(saved.model.blueprint.fields)
    if isinstance(model, General):
        architecture = type(model.net).__name__
        fields = model.net.config.to_diff_dict()
    elif isinstance(model, Decoder):
        architecture = FAMILIES[model.shape.family].architecture
        trained_length = saved.run.checkpoint.config.data.seq_len if saved.run else 0
        fields = spelled_out(fields, trained_length)
    else:
        return fields
    for stale in ("_name_or_path", "transformers_version", "transformers.js_config", "auto_map"):
        fields.pop(stale, None)
    name = str(dtype).removeprefix("torch.")
    return fields | {"architectures": [architecture], "dtype": name, "torch_dtype": name}


def _write_speech(speech: Speech, folder: Path) -> dict[str, Any]:
    """Returns the special tokens, which `config.json` repeats."""
    tokenizer, stops = speech.tokenizer, speech.stop_ids
    tokenizer.to_transformers().save_pretrained(folder)
    saved = read_json(folder / "tokenizer_config.json")
    if saved.get("tokenizer_class") == "TokenizersBackend":  # a name that transformers 4 lacks
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
        _write_json(folder / "tokenizer_config.json", saved)
    tokens = {"bos_token_id": tokenizer.bos, "eos_token_id": stops if stops[1:] else stops[0]}
    settings = {n: v for n, v in speech.generation.items() if n != "_from_model_config"}
    _write_json(folder / "generation_config.json", settings | tokens)
    return tokens


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
