"""Runs our model and `transformers`' on the same tokens, in fp32, one after the other."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor, nn

from ...common.errors import UserError
from ...data.tokenizer import Tokenizer
from ...models.base import Model
from ...models.decoder import Decoder
from ...models.sampling import Sampling
from ...models.wrapped import blocks_of
from .loaded import Saved
from .speech import as_text

LEAST_MATCH = 0.95  # the pass mark of AWS's porting flow
TOLERANCE = 1e-4  # of the largest value
PROMPT = (
    "A nerve fibre is wrapped in a fatty sheath, which lets its signals travel up to 120 metres "
    "a second. In 1854, Rudolf Virchow gave this sheath its name. The history of its study"
)
_RANDOM_PROMPT = 32  # tokens, for a model that comes without a tokenizer


@dataclass(frozen=True)
class Comparison:
    tokens: int
    greedy_match: float
    logit_error: float  # the largest difference
    largest_logit: float
    layers: int  # that were compared
    model_layers: int
    diverges_at: str | None

    @property
    def passed(self) -> bool:
        return self.diverges_at is None

    def __str__(self) -> str:
        lines = [
            f"greedy match  {self.greedy_match:.0%} of {self.tokens} tokens",
            f"logits        differ by at most {self.logit_error:.1e}; the largest is "
            f"{self.largest_logit:.1f}",
        ]
        if self.layers < self.model_layers:
            lines.append(f"layers        only the first {self.layers} of {self.model_layers}")
        failure = f"FAILED: the first to diverge from transformers is {self.diverges_at}."
        return "\n".join([*lines, "Matches transformers." if self.passed else failure])


@torch.no_grad()
def compare(
    ours: Saved,
    theirs: str,
    tokens: int,
    device: torch.device,
    rounded_to: torch.dtype = torch.float32,
    depth: int | None = None,
) -> Comparison:
    """`theirs` is a Hub id or folder. `depth` defaults to as many layers as memory holds."""
    full = len(ours.model.blocks())
    depth = min(depth or _affordable_depth(ours.model), full)
    changes = _shortening(ours.model, depth) if depth < full else {}
    prompt = _prompt(ours)[: ours.longest and ours.longest // 2]
    tokens = ours.room_after(prompt, tokens)

    ours.open_weights()  # our messages about bad files, rather than transformers' tracebacks
    ids, expected = _run_theirs(theirs, changes, prompt, tokens)
    gc.collect()
    model = ours.load(ids.shape[1], device, rounded_to, **changes).float()
    actual = _outputs(model.blocks(), lambda: _logits(model, ids.to(device)))
    greedy = torch.tensor(list(Sampling().continuation(model, prompt, tokens)))

    match = int((greedy == ids[0, len(prompt) :]).sum()) / tokens
    errors = [float((a - b).abs().max()) for a, b in zip(actual, expected, strict=True)]
    largest = [float(tensor.abs().max()) for tensor in expected]
    agree = [error <= TOLERANCE * size for error, size in zip(errors, largest, strict=True)]
    if agree[-1]:
        diverges_at = None if match >= LEAST_MATCH else "greedy decoding"
    else:
        diverges_at = "the output head" if all(agree[:-1]) else f"layer {agree.index(False)}"
    return Comparison(tokens, match, errors[-1], largest[-1], depth, full, diverges_at)


def tokenizes_alike(tokenizer: Tokenizer, folder: str) -> bool:
    """`AutoTokenizer` overrules a folder's tokenizer for some values of `model_type`."""
    text = f"{PROMPT}:\n\n    x = f(12345)  # it's naïve, 神経"
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return theirs.encode(text, add_special_tokens=False) == tokenizer.encode([text])[0]


def _affordable_depth(model: Model) -> int:
    sizes = [sum(p.numel() for p in block.parameters()) for block in model.blocks()]
    # Loading holds a weight in fp32 and, for a while, as it was stored.
    spare = psutil.virtual_memory().available // 6 - (model.parameter_count() - sum(sizes))
    return max(1, spare // max(sizes, default=1))


def _shortening(model: Model, depth: int) -> dict[str, Any]:
    """The fields of the config that change when only `depth` blocks are kept."""
    return {"num_hidden_layers": depth} | {
        name: value[:depth]
        for name, value in model.blueprint.fields.items()
        if "layer" in name and isinstance(value, list) and len(value) == len(model.blocks())
    }


def _prompt(saved: Saved) -> list[int]:
    if saved.tokenizer:
        return as_text(saved.tokenizer, PROMPT)
    random = torch.Generator().manual_seed(0)
    return torch.randint(saved.model.vocab_size or 1, [_RANDOM_PROMPT], generator=random).tolist()


def _run_theirs(
    source: str, changes: dict[str, Any], prompt: list[int], tokens: int
) -> tuple[Tensor, list[Tensor]]:
    """The prompt with its greedy continuation, and the model's outputs on both."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        source,
        dtype=torch.float32,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
        **changes,
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"transformers finds no {missing[0]} in {source}, and would make it up.")
    model.generation_config = transformers.GenerationConfig()  # greedy, and with no end
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=tokens)
    return ids, _outputs(blocks_of(model), lambda: model(ids, use_cache=False).logits[0])


def _logits(model: Any, ids: Tensor) -> Tensor:
    if isinstance(model, Decoder):
        return model.logits(model.model(ids))
    return model.predict(ids, None)[0][0]


def _outputs(blocks: Sequence[nn.Module], logits: Callable[[], Tensor]) -> list[Tensor]:
    """What each block returns while `logits` runs, and last what that returns."""
    outputs = []

    def keep(_block: nn.Module, _inputs: Any, output: Any) -> None:
        outputs.append(output[0] if isinstance(output, Sequence) else output)

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(keep))
        outputs.append(logits())
    return [output.flatten().cpu() for output in outputs]
