"""Opens the text or the conversations that a `data` section names, tokenizing them on first use."""

from itertools import combinations

from ..common.errors import UserError
from .chat.corpus import ChatCorpus
from .chat.records import is_chat
from .config import DataConfig
from .hub import HubSource
from .samples import Data
from .sources import FileSource, Source, find_source
from .text.corpus import TextCorpus
from .tokenizer import Tokenizer, load_tokenizer


def open_corpus(config: DataConfig, tokenizer: Tokenizer, seed: int, samples: int | None) -> Data:
    """Every rank calls this. `samples` is how many the run will read, if that is known."""
    corpus = _corpus(_find_sources(config), config, tokenizer, samples)
    # The evaluation's comes first: it is small, and may be broken.
    streams = [store.prepare().tokens for store in reversed(corpus.stores)]
    last, *others = ({shard.digest for shard in each.shards if shard.tokens} for each in streams)
    if config.eval_path and any(last & other for other in others):
        raise UserError(f"data.eval_path={config.eval_path} is a copy of text in data.path.")
    return corpus.data(seed)


def is_prepared(config: DataConfig, samples: int | None) -> bool:
    """Whether `open_corpus` would find its tokens. Asks the Hub for no data set."""
    sources = _find_sources(config)
    if any(isinstance(source, HubSource) and not source.is_pinned for source in sources):
        return False
    assert config.tokenizer
    corpus = _corpus(sources, config, load_tokenizer(config.tokenizer), samples)
    return all(store.find() for store in corpus.stores)


def _corpus(
    sources: list[Source], config: DataConfig, tokenizer: Tokenizer, samples: int | None
) -> TextCorpus | ChatCorpus:
    """Either has a store for each source, and gives its `data` once they are prepared."""
    if not config.column and (first := sources[0].first()) and is_chat(first.fields):
        return ChatCorpus(sources, config, tokenizer)
    return TextCorpus(sources, config, tokenizer, samples)


def _find_sources(config: DataConfig) -> list[Source]:
    """One for each weight, and then the evaluation's, if there is one."""
    groups = [[path] for path in config.paths] if config.weights else [config.paths]
    sources = [find_source(paths, "data.path") for paths in groups]
    for one, other in combinations(sources, 2):
        if one.members & other.members:  # or one would train on what the other holds out
            raise UserError(
                f"data.path has {one.name} and {other.name}, which overlap. Name each text once, "
                "and give it a larger weight."
            )
    if not config.eval_path:
        return sources
    evaluation = find_source([config.eval_path], "data.eval_path")
    return [*(_apart_from(source, evaluation) for source in sources), evaluation]


def _apart_from(source: Source, evaluation: Source) -> Source:
    """A folder may hold the evaluation files too."""
    if source.members <= evaluation.members:
        raise UserError(
            f"data.eval_path={evaluation.name} holds all of data.path={source.name}. "
            "Leave it out, and a part of data.path is held out."
        )
    if isinstance(source, HubSource):
        return source
    files = [file for file in source.files if file.resolve() not in evaluation.members]
    return FileSource(source.name, files)
