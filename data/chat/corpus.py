"""Conversations as training samples: packed whole, hidden from each other, replies as targets."""

import hashlib
import logging
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...common.errors import UserError
from ..cache import key_of
from ..config import MOST_HELD_OUT, DataConfig
from ..order import shuffled
from ..samples import IGNORE, PADDING, Batch, Data, blank_rows, text_batch
from ..shards import TokenStream
from ..sources import Source
from ..tokenizer import Tokenizer
from .encoder import TOKEN, ChatEncoder
from .store import ChatStore
from .template import PLAIN, load_template

log = logging.getLogger("myelin")


class ChatCorpus:
    def __init__(self, sources: list[Source], config: DataConfig, tokenizer: Tokenizer) -> None:
        if config.weights:
            raise UserError("data.weights mixes text only. Leave it out: each file is read once.")
        self.config, self.template = config, load_template(config, tokenizer)
        encoder = ChatEncoder(self.template, config.special_tokens)
        self.stores = [ChatStore(source, encoder, config.seq_len) for source in sources]

    def data(self, seed: int) -> Data:
        config, template, store, last = self.config, self.template, self.stores[0], self.stores[-1]
        if template.source == PLAIN:
            log.info(f"{template.tokenizer.name} has no chat template, so a plain one is used.")
        for each in self.stores:
            _report(each, config.seq_len)
        trained, held = store.transcripts, last.transcripts
        if not config.eval_path:
            is_held = _choose_held_out(store, config.held_out, config.seq_len)
            trained, held = trained[~is_held], trained[is_held]
        train = Chats(store.tokens, trained, config, seed)
        held_out = Chats(last.tokens, held, config, 0) if len(held) else None
        layout = hashlib.sha256(train.transcripts.tobytes() + train.bounds.tobytes()).hexdigest()
        return Data(
            train,
            f"{store.source.name}: {train.conversations:,} conversations in {train.size:,} "
            f"sequences, {train.filled:.0%} full, {store.counts['targets'] / store.tokens.size:.0%}"
            " targets" + (f"; {held_out.conversations:,} held out" if held_out else ""),
            key_of(store.digest, layout),
            held_out,
            held_out.size if held_out else 0,
            train.size,
            template.source,
        )


class Chats:
    """Without `isolate_documents` there is no mask, so each transcript gets a row to itself."""

    def __init__(
        self, tokens: TokenStream, transcripts: np.ndarray, config: DataConfig, seed: int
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
        inputs, targets, starts = blank_rows(len(indices), self.seq_len)
        for row, index in enumerate(indices):
            if index != PADDING:
                at, number = 0, shuffled(index, self.size, self.seed)
                members = self.transcripts[self.bounds[number] : self.bounds[number + 1]]
                for start, length, _ in members.tolist():
                    tokens, end = self.tokens.read(start, length).view(TOKEN), at + length - 1
                    inputs[row, at:end] = tokens["id"][:-1]
                    targets[row, at:end] = np.where(tokens["is_target"], tokens["id"], IGNORE)[1:]
                    starts[row, end:], at = end, end
        return text_batch(inputs, targets, starts if self.packs else None)


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each item. Longest first, each goes to the fullest row that has room for it."""
    rows, count = np.empty(len(lengths), np.int64), 0
    rooms: list[int] = []  # the amounts of room that some row has, in order
    rows_with: dict[int, list[int]] = defaultdict(list)
    for item in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[item])
        at = bisect_left(rooms, length)
        if at == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at]
        rows[item], room = row, room - length
        if not rows_with[room]:
            insort(rooms, room)
        rows_with[room].append(row)
    return rows


def _report(store: ChatStore, seq_len: int) -> None:
    name, counts = store.source.name, store.counts
    if not counts["targets"]:
        cause = f"every reply begins after data.seq_len={seq_len} tokens. Raise it"
        cause = cause if counts["truncated"] else "no conversation has an assistant's reply"
        raise UserError(f"{name} has nothing to learn: {cause}.")
    total = counts["conversations"] + counts["skipped"]
    fates = {
        "truncated": f"truncated to data.seq_len={seq_len}",
        "skipped": "skipped: they have no reply, or none within data.seq_len",
        "split": "split by reply, because the chat template rewrites earlier turns",
    }
    for key, fate in fates.items():
        if counts[key]:
            log.warning(f"{name}: {counts[key]:,} of {total:,} conversations are {fate}.")


def _choose_held_out(store: ChatStore, most_sequences: int, seq_len: int) -> np.ndarray:
    """Marks the transcripts of whole conversations, the same for every seed."""
    room = min(most_sequences, int(store.tokens.size // seq_len * MOST_HELD_OUT)) * seq_len
    conversations = store.transcripts["conversation"]
    sizes = np.bincount(conversations, store.transcripts["length"])
    held = []
    for index in range(len(sizes)):
        conversation = shuffled(index, len(sizes), 0)
        if (room := room - sizes[conversation]) < 0:
            break
        held.append(conversation)
    return np.isin(conversations, held)
