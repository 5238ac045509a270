"""A few words from a small model that has just been saved, to see what it has learnt."""

import torch

from ...models.decoding import start_reading
from ...models.sampling import Sampling
from ..config import Config
from ..saved.loaded import open_saved
from ..saved.speech import open_speech

MOST_PARAMETERS = 50e6  # takes a second or two on the host, while the devices stand idle
_TOKENS = 200


def sample_text(config: Config) -> str:
    """The start of a new document."""
    saved = open_saved(str(config.run_dir))
    speech = open_speech(saved)
    assert speech
    prompt = speech.as_text("")
    length = len(prompt) + min(_TOKENS, config.data.seq_len)  # no further than it has been trained
    read = start_reading(saved.load(length, torch.device("cpu")), length)
    tokens = Sampling(0.7, 0, 1.0, 1.0, config.seed).continuation(
        read, prompt, length - len(prompt)
    )
    text = speech.tokenizer.decode(list(tokens))
    return "".join(
        c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text
    )
