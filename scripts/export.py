"""`myelin export`: writes a run's model as a Hugging Face folder, and checks it."""

import argparse
from pathlib import Path

from ..common.errors import UserError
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
    import torch

    from ..models.decoder import Decoder
    from ..models.formats.record import read_record
    from ..models.general import General
    from ..trainer.saved.comparison import compare, tokenizes_alike
    from ..trainer.saved.export import export_adapter, export_model, rounded
    from ..trainer.saved.loaded import DTYPES, open_saved
    from ..trainer.saved.speech import open_speech

    if not read_record(arguments.run):
        raise UserError(f"{arguments.run} is not a run folder or a checkpoint. Check the path.")
    saved = open_saved(arguments.run, arguments.implementation)
    out = Path(arguments.out).expanduser().resolve()
    assert saved.run
    speech, step = open_speech(saved), saved.run.checkpoint.step
    if arguments.adapter:
        export_adapter(saved.run, speech, out)
        print(f"Wrote the adapter of step {step} to {arguments.out}.")
        return 0
    precision = arguments.dtype or ("fp32" if saved.run.record.precision == "fp32" else "bf16")
    export_model(saved, speech, DTYPES[precision], out)
    print(f"Wrote step {step} to {arguments.out}, in {precision}.", flush=True)
    if arguments.no_check or not isinstance(saved.model, Decoder | General):
        return 0
    ours, tokenizer = rounded(saved, DTYPES[precision]), speech and speech.tokenizer
    if tokenizer and not tokenizes_alike(tokenizer, str(out)):
        print(
            "FAILED: for this model_type, AutoTokenizer splits text otherwise than the run did. "
            "Load the tokenizer with PreTrainedTokenizerFast, or train with the family's own."
        )
        return 1
    comparison = compare(ours, str(out), tokenizer, _CHECKED_TOKENS, torch.device("cpu"))
    print(comparison)
    return 0 if comparison.passed else 1
