"""Runs our model and `transformers`' on the same tokens, in fp32, one after the other."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor, nn

from ...common.errors import UserError
from ...data.tokenizer import Tokenizer
from ...models.decoder import Decoder
from ...models.decoding import start_reading
from ...models.sampling import Sampling
from ...models.wrapped import Wrapped, blocks_of
from .loaded import Saved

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


@dataclass(frozen=True)
class _Observed:
    greedy: list[int]
    logits: Tensor
    layers: list[Tensor]


def compare(
    ours: Saved,
    theirs: str,
    tokenizer: Tokenizer | None,
    tokens: int,
    device: torch.device,
    depth: int | None = None,
) -> Comparison:
    """`theirs` is a Hub id or folder. `depth` defaults to as many layers as memory holds."""
    full = len(ours.model.blocks())
    depth = min(depth or _affordable_depth(ours), full)
    prompt = _prompt(ours, tokenizer)
    if isinstance(ours.model, Wrapped) and ours.model.longest:
        prompt = prompt[: ours.model.longest // 2]
    tokens = ours.room_after(len(prompt), tokens)
    changes = ours.shortening(depth) if depth < full else {}
    expected = _observe_theirs(theirs, changes, prompt, tokens)
    gc.collect()
    model = ours.load(len(prompt) + tokens, device, depth=depth if changes else None)
    actual = _observe_ours(model, prompt, expected.greedy, device)

    match = sum(a == b for a, b in zip(actual.greedy, expected.greedy, strict=True)) / tokens
    diverges_at = None
    if not _is_close(actual.logits, expected.logits):
        pairs = enumerate(zip(actual.layers, expected.layers, strict=True))
        layers = (f"layer {i}" for i, pair in pairs if not _is_close(*pair))
        diverges_at = next(layers, "the output head")
    elif match < LEAST_MATCH:
        diverges_at = "greedy decoding"
    error, largest = (actual.logits - expected.logits).abs().max(), expected.logits.abs().max()
    return Comparison(tokens, match, error.item(), largest.item(), depth, full, diverges_at)


def tokenizes_alike(tokenizer: Tokenizer, folder: str) -> bool:
    """`AutoTokenizer` overrules a folder's tokenizer for some values of `model_type`."""
    text = f"{PROMPT}:\n\n    x = f(12345)  # it's naïve, 神経"
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return theirs.encode(text, add_special_tokens=False) == tokenizer.encode([text])[0]


def _affordable_depth(saved: Saved) -> int:
    sizes = [sum(p.numel() for p in block.parameters()) for block in saved.model.blocks()]
    # Loading holds a weight in fp32 and, for a while, as it was stored.
    spare = psutil.virtual_memory().available // 6 - (saved.model.parameter_count() - sum(sizes))
    return max(1, spare // max(sizes, default=1))


def _prompt(saved: Saved, tokenizer: Tokenizer | None) -> list[int]:
    if tokenizer:
        return tokenizer.prefix + tokenizer.encode([PROMPT])[0]
    random = torch.Generator().manual_seed(0)
    return torch.randint(saved.model.vocab_size or 1, [_RANDOM_PROMPT], generator=random).tolist()


@torch.no_grad()
def _observe_theirs(
    source: str, changes: dict[str, Any], prompt: list[int], tokens: int
) -> _Observed:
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
    with _outputs_of(blocks_of(model)) as layers:
        logits = model(ids, use_cache=False).logits[0]
    return _Observed(ids[0, len(prompt) :].tolist(), logits, layers)


@torch.no_grad()
def _observe_ours(
    model: Any, prompt: list[int], forced: list[int], device: torch.device
) -> _Observed:
    ids = torch.tensor([prompt + forced]).to(device)
    with _outputs_of(model.blocks()) as layers:
        is_native = isinstance(model, Decoder)
        logits = model.logits(model.model(ids)) if is_native else model.predict(ids, None)[0][0]
    read = start_reading(model, ids.shape[1])
    return _Observed(list(Sampling().continuation(read, prompt, len(forced))), logits.cpu(), layers)


@contextmanager
def _outputs_of(blocks: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    outputs = []

    def keep(_block: nn.Module, _inputs: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, Sequence) else output).flatten().cpu())

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(keep))
        yield outputs


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= TOLERANCE * expected.abs().max())
