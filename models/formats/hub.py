"""The files of a Hugging Face model, from a folder or from the Hub."""

import json
from pathlib import Path
from typing import Any

from ...common.errors import UserError

INDEX = "model.safetensors.index.json"


def read_config(source: str) -> dict[str, Any]:
    """`source` may also be the `config.json` itself."""
    path = Path(source).expanduser()
    if file := path if path.is_file() else find_file(source, "config.json"):
        return read_json(file)
    if path.is_dir():
        raise UserError(
            f"{source} has no config.json. Give the folder of a Hugging Face model, of a run, "
            "or of a torchtitan checkpoint (step-N)."
        )
    raise UserError(
        f"{source} is not a folder, and the Hub gave no config.json for it. Check the name and "
        "the connection; a private model needs `hf auth login` or HF_TOKEN."
    )


def weight_files(source: str) -> list[Path]:
    if single := find_file(source, "model.safetensors"):
        return [single]
    index = find_file(source, INDEX)
    if not index:
        raise UserError(
            f"{source} has no model.safetensors or {INDEX}. Pickled weights (.bin) can run code "
            "and are not read: save them again with transformers' save_pretrained."
        )
    files = []
    for name in sorted(set(read_json(index).get("weight_map", {}).values())):
        if not (file := find_file(source, name)):
            raise UserError(f"{source} lacks {name}, which its {INDEX} lists. Fetch it again.")
        files.append(file)
    return files


def find_file(source: str, name: str) -> Path | None:
    """Downloads it if need be. None if the model has no such file."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except errors.GatedRepoError as error:
        raise UserError(
            f"{source} is gated. Accept its terms at https://huggingface.co/{source}, then run "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except errors.HFValidationError as error:
        raise UserError(f"{source} is neither a folder nor a Hub id. Check the path.") from error
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError):
        return None
    except OSError as error:
        raise UserError(f"{name} of {source} could not be downloaded: {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} could not be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return content
