import json
import sysconfig
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from myelin.common.errors import UserError
from myelin.data import records
from myelin.data.text import encoder as passages
from myelin.data.tokenizer import load_tokenizer
from tests.support.corpora import (
    BOS,
    EOS,
    documents,
    framed,
    stored,
    write_lines,
    write_word_tokenizer,
)


def trained(style):
    """With the traps of published ones: it adds its own BOS, and remembers to truncate."""
    backend = tokenizers.Tokenizer(models.BPE())
    is_bytes = style == "byte-level"
    backend.pre_tokenizer = pre_tokenizers.ByteLevel() if is_bytes else pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<s>", "</s>"])
    backend.train_from_iterator([*documents(50), "<s></s>/"], trainer)
    if style == "llama2":
        backend.pre_tokenizer = None
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(spaces)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(8)
    backend.save("tokenizer.json")
    backend.no_truncation()
    return backend


@pytest.mark.parametrize("style", ["byte-level", "metaspace", "llama2"])
def test_long_documents_get_the_tokens_that_they_would_whole(style, monkeypatch):
    monkeypatch.setattr(passages, "PASSAGE", 150)
    monkeypatch.setattr(records, "_READ", 111)
    backend, texts = trained(style), documents(6, words=400)
    expected = [token for text in texts for token in (*backend.encode(text).ids, 1)]
    for number, text in enumerate(texts):
        Path(f"{number}.txt").write_text(text, encoding="utf-8")
    assert stored("*.txt", "tokenizer.json") == expected
    assert stored(write_lines("a.jsonl", texts), "tokenizer.json") == expected


def test_a_document_with_no_seam_loses_nothing(monkeypatch):
    monkeypatch.setattr(passages, "PASSAGE", 17)
    backend, text = trained("byte-level"), "thecatran" * 30
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokens = stored(write_lines("a.jsonl", [text]), "tokenizer.json")
    assert backend.decode(tokens).replace(" ", "") == text
    assert stored("a.jsonl") == framed([text])


def test_each_document_has_one_bos_and_one_eos_whatever_it_spells_out(caplog):
    trained("byte-level")
    tokens = stored(write_lines("a.jsonl", ["<s>the cat</s>", "the </s><s> cat"]), ".")
    assert [token for token in tokens if token < 2] == [0, 1, 0, 1]
    assert "a.jsonl, line 2: </s> inside a document is kept as plain text" in caplog.text
    path = write_lines("b.jsonl", ["a<|eos|>b"])
    assert stored(path) == framed(["a<|eos|>b"])
    assert stored(path, special_tokens=True) == [BOS, 97, EOS, 98, EOS]


def test_ids_above_65535_are_intact():
    tokenizer = write_word_tokenizer("words", 70_000)
    path = write_lines("a.jsonl", ["w65535 w65536", "w69998 w3"])
    assert stored(path, tokenizer) == [65535, 65536, 69999, 69998, 3, 69999]


def test_the_settings_beside_a_tokenizer_say_what_frames_a_document():
    trained("byte-level")
    Path("config.json").write_text(json.dumps({"bos_token_id": 5, "eos_token_id": 6}))
    assert (load_tokenizer(".").prefix, load_tokenizer(".").eos) == ([5], 6)
    settings = {"bos_token": None, "eos_token": {"content": "<s>"}}
    Path("tokenizer_config.json").write_text(json.dumps(settings))
    assert (load_tokenizer(".").prefix, load_tokenizer(".").eos) == ([], 0)
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": None}))
    with pytest.raises(UserError, match="no token that ends a document"):
        load_tokenizer(".")
    Path("tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="not a valid tokenizer"):
        load_tokenizer(".")


def test_a_run_folder_gives_its_tokenizer():
    Path("run/checkpoints/step-1").mkdir(parents=True)
    Path("run/config.yaml").write_text("data: {tokenizer: bytes}")
    assert load_tokenizer("run").is_bytes
    original = load_tokenizer(write_word_tokenizer("words", 10))
    original.save(Path("run/tokenizer"))
    Path("words/tokenizer.json").unlink()
    assert load_tokenizer("run/checkpoints/step-1").fingerprint == original.fingerprint


def test_transformers_reads_the_byte_tokenizer_as_we_do():
    text = "".join(map(chr, range(1, 300))) + " 東京 🙂 ."
    load_tokenizer("bytes").to_transformers().save_pretrained("exported")
    loaded = load_tokenizer("exported")
    assert loaded.is_bytes and loaded.encode([text]) == [list(text.encode())]
    theirs = loaded.to_transformers()
    assert theirs(text)["input_ids"] == [BOS, *text.encode()] and theirs.eos_token_id == EOS
    assert theirs.decode(list(text.encode())) == text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_published_tokenizers_give_the_tokens_of_their_files_also_once_exported(name, monkeypatch):
    from huggingface_hub import hf_hub_download

    monkeypatch.setattr(passages, "PASSAGE", 2048)
    theirs = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    folder, eos = Path(sysconfig.get_path("stdlib")), theirs.token_to_id("<|endoftext|>")
    texts = [file.read_text("utf-8") for file in sorted(folder.glob("[a-c]*.py"))]
    expected = [token for row in theirs.encode_batch(texts) for token in (*row.ids, eos)]
    assert stored(folder / "[a-c]*.py", name) == expected
    load_tokenizer(name).to_transformers().save_pretrained("exported")
    assert stored(folder / "[a-c]*.py", "exported") == expected
