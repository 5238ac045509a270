"""Writes a run's model as a Hugging Face folder, holding one file's worth of it at a time."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...common.errors import UserError
from ...data.tokenizer import Tokenizer
from ...models.config import is_torchtitan
from ...models.decoder import Decoder
from ...models.formats.adapters import write_peft
from ...models.formats.hub import INDEX, read_json
from ...models.formats.pretrained import to_disk
from ...models.formats.record import read_record
from ...models.formats.stored import block_of, tensors_of
from ...models.general import General
from ...models.shape import spelled_out
from .loaded import Saved
from .speech import generation_config
from .weights import trained_weights

_FILE_BYTES = 2 * 10**9


def export_model(run: Saved, dtype: torch.dtype, out: Path) -> None:
    with _new_folder(out) as folder:
        _write_weights(run, dtype, folder)
        tokens = _write_tokenizer(run.tokenizer, folder) if run.tokenizer else {}
        _write_json(folder / "config.json", _config(run, dtype, tokens))


def export_adapter(run: Saved, out: Path) -> None:
    assert run.record and run.checkpoint
    lora, base = run.checkpoint.config.model.lora, run.record.pretrained
    if not lora.rank:
        raise UserError("This run trained every weight, so it has no adapter. Leave out --adapter.")
    if not base or is_torchtitan(base) or read_record(base):
        raise UserError(
            "An adapter needs a Hugging Face model to sit on, and this run did not start from "
            "one. Leave out --adapter."
        )
    run.open_weights()  # refuses a base that has changed
    with _new_folder(out) as folder:
        write_peft(trained_weights(run.checkpoint), run.model, lora, base, folder)
        if run.tokenizer:
            _write_tokenizer(run.tokenizer, folder)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """The folder gets its name only once it is whole, and replaces nothing but an empty one."""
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


def _write_weights(run: Saved, dtype: torch.dtype, folder: Path) -> None:
    model, groups = run.model, {}
    for name, tensor in tensors_of(model).items():
        groups.setdefault(block_of(name) or name, {})[name] = tensor  # a file may fuse a block's
    split = split_state_dict_into_shards_factory(
        groups,
        get_storage_size=lambda group: sum(t.numel() for t in group.values()) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    places = {}
    for file, keys in split.filename_to_tensors.items():
        tensors = {}
        for key in keys:
            on_disk = to_disk(model, {n: run.read(n, t, dtype) for n, t in groups[key].items()})
            tensors |= {name: tensor.contiguous() for name, tensor in on_disk.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    if split.is_sharded:
        _write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": places})


def _config(run: Saved, dtype: torch.dtype, tokens: dict[str, Any]) -> dict[str, Any]:
    assert run.checkpoint
    model, fields = run.model, run.model.blueprint.fields
    if isinstance(model, General):
        fields = json.loads(model.net.config.to_json_string())
        architecture = type(model.net).__name__
    elif isinstance(model, Decoder):
        fields = spelled_out(fields, run.checkpoint.config.data.seq_len)
        architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model.shape.family]
    else:
        return fields
    for stale in ("_name_or_path", "transformers_version", "transformers.js_config", "auto_map"):
        fields.pop(stale, None)
    name = str(dtype).removeprefix("torch.")
    return fields | tokens | {"architectures": [architecture], "dtype": name, "torch_dtype": name}


def _write_tokenizer(tokenizer: Tokenizer, folder: Path) -> dict[str, Any]:
    """Returns the special tokens, which `config.json` repeats."""
    tokenizer.to_transformers().save_pretrained(folder)
    saved = read_json(folder / "tokenizer_config.json")
    if saved.get("tokenizer_class") == "TokenizersBackend":  # a name that transformers 4 lacks
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
        _write_json(folder / "tokenizer_config.json", saved)
    settings = generation_config(tokenizer)
    stops = settings["eos_token_id"]
    tokens = {"bos_token_id": tokenizer.bos, "eos_token_id": stops if stops[1:] else stops[0]}
    _write_json(folder / "generation_config.json", settings | tokens)
    return tokens


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
