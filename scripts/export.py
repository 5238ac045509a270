"""`myelin export`: writes a run's model as a Hugging Face folder, and checks it."""

import argparse
from pathlib import Path

from ..common.errors import UserError
from ..models.formats.record import read_record
from .options import add_implementation

_CHECKED_TOKENS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16"], help="by default, the one that the run computed in"
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write a LoRA run's adapter alone, in PEFT's format"
    )
    parser.add_argument(
        "--no-check", action="store_true", help="skip the comparison with transformers"
    )
    add_implementation(parser)


def run(arguments: argparse.Namespace) -> int:
    out = Path(arguments.out).expanduser().resolve()
    if not (record := read_record(arguments.run)):
        raise UserError(f"{arguments.run} is not a run folder or a checkpoint. Check the path.")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{arguments.out} is already in use. Name a new or empty folder.")

    import torch

    from ..models.decoder import Decoder
    from ..models.general import General
    from ..trainer.saved.comparison import compare, tokenizes_alike
    from ..trainer.saved.export import export_adapter, export_model
    from ..trainer.saved.loaded import DTYPES, Saved

    saved = Saved(arguments.run, arguments.implementation)
    assert saved.checkpoint
    step = saved.checkpoint.step
    if arguments.adapter:
        export_adapter(saved, out)
        print(f"Wrote the adapter of step {step} to {arguments.out}.")
        return 0
    precision = arguments.dtype or ("fp32" if record.precision == "fp32" else "bf16")
    export_model(saved, DTYPES[precision], out)
    print(f"Wrote step {step} to {arguments.out}, in {precision}.", flush=True)
    if arguments.no_check or not isinstance(saved.model, Decoder | General):
        return 0
    if saved.tokenizer and not tokenizes_alike(saved.tokenizer, str(out)):
        print(
            "FAILED: for this model_type, AutoTokenizer splits text otherwise than the run did. "
            "Load the tokenizer with PreTrainedTokenizerFast, or train with the family's own."
        )
        return 1
    comparison = compare(saved, str(out), _CHECKED_TOKENS, torch.device("cpu"), DTYPES[precision])
    print(comparison)
    return 0 if comparison.passed else 1
