from pathlib import Path

import pytest
import torch

from myelin.common.errors import UserError
from myelin.data.tokenizer import load_tokenizer
from myelin.models.decoding import start_reading
from myelin.models.sampling import Sampling
from tests.support.published import GENERAL, NATIVE, command, load, publish, tokens
from tests.support.ranks import myelin

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|bos|>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)


def publish_with_tokenizer(name="llama3", template=None):
    model, tokenizer = publish(name, "base"), load_tokenizer("bytes").to_transformers()
    tokenizer.chat_template = template
    tokenizer.save_pretrained("base")
    return model, tokenizer


@pytest.mark.parametrize("name", NATIVE | GENERAL)
def test_the_cache_gives_the_logits_of_the_whole_text(name):
    ids = tokens(1)
    expected = publish(name, "base")(ids).logits[0, 6:]
    read, (row,) = start_reading(load("base"), ids.shape[1]), ids.tolist()
    actual = torch.stack([read(row[:7]), *(read([token]) for token in row[7:])])
    assert (actual - expected).abs().max() < 1e-4


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (9, 1.0), (0, 0.6), (9, 0.6), (999, 0.0)])
def test_sampling_follows_transformers(top_k, top_p):
    import transformers

    logits, earlier = 3 * torch.randn(1, 263, generator=torch.manual_seed(0)), tokens(1)
    rules = [
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(top_k or 263),
        transformers.TopPLogitsWarper(top_p),
    ]
    actual = Sampling(0.7, top_k, top_p, 1.3).scores(logits[0], earlier[0].tolist())
    expected = transformers.LogitsProcessorList(rules)(earlier, logits)[0]
    torch.testing.assert_close(actual.softmax(0), expected.softmax(0))


def said(capsys, *words):
    capsys.readouterr()
    assert command("generate", "base", "--device=cpu", "--max-tokens=40", *words) == 0
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.parametrize("chats", [False, True])
def test_prints_what_transformers_generates(chats, capsys):
    model, tokenizer = publish_with_tokenizer(template=TEMPLATE if chats else None)
    text = "[system]Hush<|bos|>[user]né<|bos|>[assistant]" if chats else "<|bos|>né"
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    options = {"max_new_tokens": 40, "repetition_penalty": 1.2}
    new = model.generate(ids, eos_token_id=[257, 256] if chats else 257, **options)[
        0, len(ids[0]) :
    ]
    reply = tokenizer.decode(new, skip_special_tokens=True)
    system = ["--system=Hush"] if chats else []
    output = said(capsys, "--prompt=né", "--repetition-penalty=1.2", *system)
    assert len(reply) > 10 and output == (reply if chats else f"né{reply}")


def test_stops_at_the_end_of_a_turn(capsys):
    model, _ = publish_with_tokenizer(template=TEMPLATE)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 100
        model.lm_head.weight[256, 0], model.lm_head.weight[ord("a"), 0] = 50, 40
    model.save_pretrained("base", max_shard_size="60KB")
    words = ["--prompt=x", "--repetition-penalty=1.1"]
    assert said(capsys, *words) == ""


def test_a_seed_repeats_its_sample(capsys):
    publish_with_tokenizer()
    first, again, other = (
        said(capsys, "--prompt=", "--top-k=50", f"--seed={s}") for s in (1, 1, 2)
    )
    assert first == again != other


def test_what_cannot_be_generated_is_refused():
    publish("gpt2", "base")
    with pytest.raises(UserError, match="has no tokenizer"):
        command("generate", "base", "--prompt=x")
    publish_with_tokenizer("gpt2")
    with pytest.raises(UserError, match="has no chat template"):
        command("generate", "base", "--prompt=x", "--chat")
    with pytest.raises(UserError, match="64 positions"):
        command("generate", "base", "--prompt", "x" * 63)
    assert command("generate", "base", "--prompt", "x" * 60) == 0
    with pytest.raises(SystemExit):
        command("generate", "base", "--prompt=x", "--temperature=nan")


@pytest.mark.parametrize("device", ["cpu", pytest.param("neuron", marks=pytest.mark.slow)])
def test_a_run_repeats_what_it_learned(device):
    Path("text.txt").write_text("one two three. " * 300)
    settings = ["data.path=text.txt", "data.seq_len=32", "model.config.num_hidden_layers=1"]
    myelin(
        "train", *settings, "train.steps=40", "train.global_batch=4", "run.dir=run", "device=cpu"
    )
    words = ["--prompt", "one two three. one t", "--max-tokens=10", f"--device={device}"]
    finished = myelin("generate", "run", *words, standin=device == "neuron")
    assert finished.output.splitlines()[-1] == "one two three. one two three. "
