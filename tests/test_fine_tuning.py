"""The `sft` and `lora` recipes from end to end, judged by transformers and PEFT."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from myelin.data.corpus import open_corpus
from myelin.data.tokenizer import load_tokenizer
from myelin.trainer.checkpoint.reader import open_checkpoint
from myelin.trainer.settings.compose import compose
from tests.support.published import publish
from tests.support.ranks import ROOT, myelin, run_ranks
from tests.support.steps import Rig, Trial, assert_close, relative_error

CHATS = [
    [{"role": "user", "content": "Hi" + "!" * i}, {"role": "assistant", "content": "Arr" * (i + 1)}]
    for i in range(9)
]
CHATS[0] *= 2
# Its end-of-turn token is not the tokenizer's EOS.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|bos|> {% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
SETTINGS = [
    "model.pretrained=base",
    "data.path=chats.jsonl",
    "data.chat_template=own.jinja",
    "data.seq_len=128",
]


def make_base(family):
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    changes = no_dropout | {"max_position_embeddings": 128} if family == "gpt2" else {}
    load_tokenizer("bytes").save(Path("base"))
    publish(family, "base", **changes)
    for name, chats in (("chats.jsonl", CHATS), ("reversed.jsonl", CHATS[::-1])):
        Path(name).write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    Path("own.jinja").write_text(TEMPLATE)


def summed_loss(model):
    """Of each conversation alone, tokenized here, and the count of its targets."""
    total, count = 0, 0
    for chat in CHATS:
        ids, labels = [], []
        for message in chat:
            opening, said = f"[{message['role']}]".encode(), [*message["content"].encode(), 256]
            ids += [*opening, *said, ord(" ")]
            learned = said if message["role"] == "assistant" else [-100] * len(said)
            labels += [-100] * len(opening) + learned + [-100]
        output = model(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=1)
        total, count = total + output.loss, count + sum(label >= 0 for label in labels)
    return total, count


def packed_and_alone(family):
    from transformers import AutoModelForCausalLM

    make_base(family)
    config = compose(["recipe=sft", *SETTINGS, "train.global_batch=4"])
    trial = Trial(Rig(), config)
    data = open_corpus(config.data, load_tokenizer("base"), 0, None)
    assert data.epoch_size == 4
    trial.samples = data.train
    loss, _, gradients = trial.train(1)

    theirs = AutoModelForCausalLM.from_pretrained("base")
    total, count = summed_loss(theirs)
    total.backward()
    assert loss == pytest.approx(total.item() / count, rel=1e-5)
    assert_close(
        {name.removeprefix("net."): gradient for name, gradient in gradients.items()},
        {name: weight.grad.numpy() for name, weight in theirs.named_parameters()},
    )


@pytest.mark.parametrize("family", ["llama3", "mistral", "gpt2"])
def test_packed_gradients_are_those_of_each_conversation_alone(family):
    run_ranks(1, packed_and_alone, family)


def losses(run):
    return [
        json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()
    ]


def load_exports():
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert 256 in merged.generation_config.eos_token_id
    for folder in ("merged", "adapter"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    adapted = AutoPeftModelForCausalLM.from_pretrained("adapter")
    ids = torch.arange(100)[None]
    with torch.no_grad():
        assert relative_error(merged(ids).logits, adapted(ids).logits) < 1e-5
        total, count = summed_loss(adapted)
    return total.item() / count


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama3", "parallel.tp=2"),
        pytest.param("qwen3_moe", "parallel.ep=2", marks=pytest.mark.slow),
        pytest.param("gemma2", "parallel.tp=2", marks=pytest.mark.slow),
        pytest.param("gpt2", "parallel.shard=2", marks=pytest.mark.slow),
    ],
)
def test_lora_resumes_on_another_layout_and_exports(family, layout):
    run_ranks(1, make_base, family)
    # A batch of 5 and an epoch of 4: three epochs are two whole batches, and two sequences.
    train = ["train", "recipe=lora", *SETTINGS, "train.global_batch=5", "optimizer.lr=0.01"]
    train += ["data.eval_path=reversed.jsonl"]
    myelin(*train, "run.dir=whole")
    myelin(*train, "run.dir=parts", "train.stop_at=1")
    myelin(*train, "run.dir=parts", layout, ranks=2)
    assert len(losses("whole")) == 3
    np.testing.assert_allclose(losses("parts"), losses("whole"), rtol=1e-5)
    saved = [name for name in open_checkpoint("parts").tensors if name.startswith("model.")]
    assert saved
    assert all(".lora_" in name for name in saved)

    Path("own.jinja").unlink()  # the run keeps its own copy
    myelin("export", "parts", "merged")
    myelin("export", "parts", "adapter", "--adapter")
    first, *_, last = map(json.loads, Path("parts/metrics.jsonl").read_text().splitlines())
    assert run_ranks(1, load_exports)[0] == pytest.approx(last["eval_loss"], rel=1e-5)
    assert last["eval_loss"] < first["eval_loss"] - 0.1


def ask_as_the_tutorial_does(code):
    """What it prints, and the last token that the model gave for each question."""
    from transformers import GenerationMixin

    generate, printed, last_tokens = GenerationMixin.generate, [], []

    def spy(*args, **options):
        output = generate(*args, **options)
        last_tokens.append(output[0, -1].item())
        return output

    GenerationMixin.generate = spy
    exec(code, {"print": printed.append})
    return printed, last_tokens


@pytest.mark.slow
def test_the_tutorial_as_written():
    page = (ROOT / "docs/fine-tuning.md").read_text()
    blocks = dict(re.findall(r"^```(sh|python)\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    for line in blocks["sh"].splitlines():
        program, *words = shlex.split(line)
        assert program == "myelin"
        print(myelin(*words, timeout=1800).output)
    ((answers, last_tokens),) = run_ranks(1, ask_as_the_tutorial_does, blocks["python"])
    print(*answers, sep="\n")
    assert last_tokens == [2, 2, 2]  # <|im_end|>
    assert all(answer.startswith("Arr") and "matey" in answer for answer in answers)
    assert "Paris" in answers[0]
