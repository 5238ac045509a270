"""Conversations as training samples: packed whole, hidden from each other, replies as targets."""

import hashlib
import logging
from collections.abc import Sequence

import numpy as np

from ...common.errors import UserError
from ..cache import key_of
from ..config import DataConfig
from ..order import shuffled
from ..samples import IGNORE, PADDING, Batch, Data, text_batch
from ..sources import Source
from ..tokenizer import Tokenizer
from .packing import pack
from .store import ChatStore, is_stored, open_store
from .template import PLAIN, load_template
from .tokens import ChatEncoder

log = logging.getLogger("myelin")


class Chats:
    """Without `isolate_documents` there is no mask, so each transcript gets a row to itself."""

    def __init__(
        self, tokens: np.ndarray, transcripts: np.ndarray, config: DataConfig, seed: int
    ) -> None:
        self.tokens, self.seed = tokens, seed
        self.seq_len, self.packs = config.seq_len, config.isolate_documents
        lengths = transcripts["length"] - 1
        rows = pack(lengths, self.seq_len) if self.packs else np.arange(len(lengths))
        self.transcripts = transcripts[np.argsort(rows, kind="stable")]
        self.bounds = np.concatenate([[0], np.bincount(rows).cumsum()])
        self.size = len(self.bounds) - 1
        self.conversations = len(np.unique(transcripts["conversation"]))
        self.filled = lengths.sum() / (self.size * self.seq_len)

    def read(self, indices: Sequence[int]) -> Batch:
        inputs = np.zeros((len(indices), self.seq_len), np.int32)
        targets, starts = np.full_like(inputs, IGNORE), np.zeros_like(inputs)
        for row, index in enumerate(indices):
            at = 0
            for tokens in self._row(index):
                span = slice(at, at + len(tokens) - 1)
                inputs[row, span] = tokens["id"][:-1]
                targets[row, span] = np.where(tokens["is_target"], tokens["id"], IGNORE)[1:]
                starts[row, span], at = at, span.stop
            starts[row, at:] = at
        return text_batch(inputs, targets, starts if self.packs else None)

    def _row(self, index: int) -> list[np.ndarray]:
        if index == PADDING:
            return []
        row = shuffled(index, self.size, self.seed)
        members = self.transcripts[self.bounds[row] : self.bounds[row + 1]]
        return [self.tokens[start : start + length] for start, length, _ in members.tolist()]


def open_chat(sources: list[Source], config: DataConfig, tokenizer: Tokenizer, seed: int) -> Data:
    """`sources` are `data.path`'s and, if it is set, `data.eval_path`'s."""
    if config.weights:
        raise UserError("data.weights mixes text only. Leave it out, and each file is read once.")
    template = load_template(config, tokenizer)
    if template.source == PLAIN:
        log.info(f"{tokenizer.name} has no chat template, so the run uses a plain one.")
    encoder = ChatEncoder(template, config.special_tokens)
    stores = [_open_and_report(source, encoder, config.seq_len) for source in sources]
    if config.eval_path and stores[0].digest == stores[-1].digest:
        raise UserError(f"data.eval_path={config.eval_path} is a copy of data.path.")
    store, trained, held = stores[0], stores[0].transcripts, stores[-1].transcripts
    if not config.eval_path:
        is_held = _choose_held_out(store, config.held_out, config.seq_len)
        trained, held = trained[~is_held], trained[is_held]
    train = Chats(store.tokens, trained, config, seed)
    held_out = Chats(stores[-1].tokens, held, config, 0) if len(held) else None

    description = (
        f"{sources[0].name}: {train.conversations:,} conversations in {train.size:,} sequences, "
        f"{train.filled:.0%} full, {store.counts['targets'] / len(store.tokens):.0%} targets"
        + (f"; {held_out.conversations:,} held out" if held_out else "")
    )
    layout = hashlib.sha256(train.transcripts.tobytes() + train.bounds.tobytes()).hexdigest()
    return Data(
        train,
        description,
        key_of(store.digest, layout),
        held_out,
        held_out.size if held_out else 0,
        train.size,
        template.source,
    )


def chat_is_prepared(sources: list[Source], config: DataConfig, tokenizer: Tokenizer) -> bool:
    encoder = ChatEncoder(load_template(config, tokenizer), config.special_tokens)
    return all(is_stored(source, encoder, config.seq_len) for source in sources)


def _open_and_report(source: Source, encoder: ChatEncoder, seq_len: int) -> ChatStore:
    store = open_store(source, encoder, seq_len)
    total = store.counts["conversations"] + store.counts["skipped"]
    fates = {
        "truncated": f"truncated to data.seq_len={seq_len}",
        "skipped": "skipped: they have no reply, or none within data.seq_len",
        "split": "split by reply, because the chat template rewrites earlier turns",
    }
    for key, fate in fates.items():
        if count := store.counts[key]:
            log.warning(f"{source.name}: {count:,} of {total:,} conversations are {fate}.")
    return store


def _choose_held_out(store: ChatStore, most_sequences: int, seq_len: int) -> np.ndarray:
    """Marks the transcripts of whole conversations, the same for every seed."""
    room = min(most_sequences, len(store.tokens) // seq_len // 20) * seq_len
    conversations = store.transcripts["conversation"]
    sizes = np.bincount(conversations, store.transcripts["length"])
    is_held = np.zeros(len(sizes), bool)
    for index in range(len(sizes)):
        conversation = shuffled(index, len(sizes), 0)
        room -= sizes[conversation]
        if room < 0:
            break
        is_held[conversation] = True
    return is_held[conversations]
