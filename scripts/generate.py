"""`myelin generate`: streams text from a run or a model, for looking at it."""

import argparse

from ..common.errors import UserError
from .options import add_device, add_implementation, within


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN_OR_MODEL", help="a run folder, checkpoint, Hub id or model folder")
    add("--prompt", required=True, metavar="TEXT")
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send the prompt as a user's message; by default, if there is a chat template",
    )
    add("--max-tokens", type=within(int, 1, 2**20), default=256, help="to generate (256)")
    add("--temperature", type=within(float, 0), help="0 is greedy (0, or 1 with --top-k or -p)")
    add("--top-k", type=within(int, 0), default=0, help="draw from this many tokens")
    add("--top-p", type=within(float, 0, 1), default=1, help="draw from this much probability")
    add("--repetition-penalty", type=within(float, 0.01), default=1, help="1 is none")
    add("--seed", type=within(int, 0), default=0)
    add_device(parser, "auto")
    add_implementation(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..trainer.backends.choice import choose_backend

    backend = choose_backend(arguments.device)

    from tokenizers.decoders import DecodeStream

    from ..models.sampling import Sampling
    from ..trainer.saved.loaded import DTYPES, Saved
    from ..trainer.saved.speech import as_chat, as_text, generation_config
    from ..trainer.world import World

    saved, system = Saved(arguments.model, arguments.implementation), arguments.system
    if not (tokenizer := saved.tokenizer):
        raise UserError(f"{arguments.model} has no tokenizer, so it cannot read or write text.")
    if system is not None and arguments.chat is False:
        raise UserError("--system needs the chat template. Leave out --no-chat.")
    if (chats := arguments.chat) is None:
        chats = system is not None or bool(tokenizer.chat_template)
    text = arguments.prompt
    prompt = as_chat(tokenizer, text, system) if chats else as_text(tokenizer, text)
    count = saved.room_after(prompt, arguments.max_tokens)

    dtype, world = DTYPES[backend.default_precision], World()
    need, capacity = saved.model.parameter_count() * dtype.itemsize, backend.memory_bytes(world)
    if need > capacity:
        raise UserError(
            f"The model takes {need / 2**30:.0f} GiB and the device has {capacity / 2**30:.0f}. "
            "Export it, and serve it with vLLM."
        )
    model = saved.load(len(prompt) + count, backend.start(world), dtype)
    stops = generation_config(tokenizer)["eos_token_id"]

    temperature = arguments.temperature
    if temperature is None:
        temperature = float(arguments.top_k > 0 or arguments.top_p < 1)
    sampling = Sampling(
        temperature, arguments.top_k, arguments.top_p, arguments.repetition_penalty, arguments.seed
    )
    # Given the prompt, so that the first word keeps the space before it.
    stream = DecodeStream([] if chats else prompt, skip_special_tokens=True)
    print("" if chats else text, end="", flush=True)
    for token in sampling.continuation(model, prompt, count):
        if token in stops:
            break
        print(stream.step(tokenizer.backend, token) or "", end="", flush=True)
    print()
    return 0
