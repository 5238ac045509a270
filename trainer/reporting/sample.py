"""A few words from a small model that has just been saved, to see what it has learnt."""

import torch

from ...models.sampling import Sampling
from ..config import Config
from ..saved.loaded import Saved
from ..saved.speech import as_text

MOST_PARAMETERS = 50e6  # takes a second or two on the host, while the devices stand idle
_TOKENS = 200


def sample_text(config: Config) -> str:
    """The start of a new document."""
    saved = Saved(str(config.run_dir))
    assert saved.tokenizer
    prompt = as_text(saved.tokenizer, "")
    count = min(_TOKENS, config.data.seq_len)  # no further than it has been trained
    model = saved.load(len(prompt) + count, torch.device("cpu"))
    tokens = Sampling(0.7, seed=config.seed).continuation(model, prompt, count)
    text = saved.tokenizer.decode(list(tokens))
    return "".join(
        c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text
    )
