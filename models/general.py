"""Any causal language model of `transformers`, run by that library's own code."""

import copy
import inspect
import re
import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers import conversion_mapping, core_model_loading, masking_utils

from ..common.errors import UserError
from .formats.stored import Stored, Weights, block_of
from .wrapped import PREFIX, Wrapped, seeded

# The styles of a `transformers` TP plan, by the dimension of the weight that each splits.
_SPLITS = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
_UNSPLIT = {"replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj"}
_ATTENTION_ONLY = {"full_attention", "sliding_attention", "chunked_attention"}
_SEE_ALL_INPUT = {"cpmant"}  # listed as causal, yet each token attends to the later ones


class General(Wrapped):
    net: Any

    def __init__(self, fields: Mapping[str, Any], seq_len: int) -> None:
        config = read_config(fields)
        text = config.get_text_config()
        rotates = getattr(text, "rope_parameters", None)  # otherwise positions are rows of a table
        longest = None if rotates else getattr(text, "max_position_embeddings", None)
        super().__init__(partial(_construct, config), text.vocab_size, longest)
        parts = [part for block in self.blocks() for part in block.modules()]
        causal = [part.is_causal for part in parts if hasattr(part, "is_causal")]
        if (causal and not any(causal)) or not getattr(text, "is_causal", True):
            raise UserError("The model attends to later tokens: it is not a causal language model.")
        self.seq_len, self.text_config = seq_len, text
        # The files may also hold parts for images, which the language model leaves out.
        self._is_part = type(self.net.config) is not type(config)
        self.description = f"transformers' {type(self.net).__name__}, {len(self.blocks())} layers"
        # Such models take a position that falls back as the start of another document.
        self._isolates = (
            self.net.is_backend_compatible()
            and set(getattr(text, "layer_types", None) or ()) <= _ATTENTION_ONLY
        )

    def predict(self, ids: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor | None]:
        options = {}
        if starts is not None:
            if not self._isolates:
                raise self.cannot_isolate()
            positions = torch.arange(ids.shape[1], dtype=starts.dtype, device=starts.device)
            options["position_ids"] = positions - starts
        # The original waits for the device to learn what we know, and its answer changes the graph.
        with patch.object(masking_utils, "find_packed_sequence_indices", lambda _: starts):
            output = self.net(input_ids=ids, use_cache=False, **options)
        balance = output.get("aux_loss")
        if not isinstance(balance, Tensor):
            return output.logits, None
        return output.logits, balance * self.text_config.router_aux_loss_coef

    def compiled_parts(self) -> Sequence[nn.Module]:
        if getattr(self.text_config, "output_router_logits", False):
            raise UserError(
                "The model's output_router_logits collects its balancing loss through hooks, "
                "which cannot be compiled. Use compile=false."
            )
        # Attention sets a context variable and resets it, which a recomputed region must allow.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        return self.blocks()

    def flops_per_token(self) -> float:
        """As the native decoder counts, with only the experts that a token visits."""
        text, table = self.text_config, self.net.get_input_embeddings()
        weights = self.parameter_count()
        if not getattr(text, "tie_word_embeddings", False):
            weights -= table.weight.numel()
        for name, parameter in self.named_parameters():
            if ".experts." in name and parameter.dim() == 3:
                visited = getattr(text, "num_experts_per_tok", len(parameter)) / len(parameter)
                weights -= parameter.numel() * (1 - visited)
        attends = hasattr(text, "num_attention_heads")
        return (
            6.0 * weights + attends * 12 * len(self.blocks()) * table.embedding_dim * self.seq_len
        )

    def planned_layers(self) -> dict[str, str]:
        """The style of each layer of a block that the model's own TP plan splits, by path.

        Empty if the plan has a style that `parallel/transformers_plan.py` lacks.
        """
        in_blocks = {part for block in self.blocks() for part in block.modules()}
        plan = {p: s for p, s in (self.net.tp_plan or {}).items() if re.search(r"\.\*\.", p)}
        if not set(plan.values()) <= {*_SPLITS, *_UNSPLIT}:
            return {}
        return {
            PREFIX + path: style
            for path, part in self.net.named_modules()
            for pattern, style in plan.items()
            if part in in_blocks and style in _SPLITS
            if fnmatchcase(path, pattern) and path.count(".") == pattern.count(".")
        }

    def split_sizes(self) -> dict[str, int]:
        sizes, layers = {}, self.planned_layers()
        if "colwise" in layers.values():
            for name in ("num_attention_heads", "num_key_value_heads"):
                if count := getattr(self.text_config, name, None):
                    sizes[f"model's {name}"] = count
        for path, style in layers.items():
            size = self.get_parameter(f"{path}.weight").shape[_SPLITS[style]]
            sizes[f"split width of {path.rpartition('.')[2]} ({size})"] = size
        return sizes

    def drawn(self, seed: int) -> Weights:
        """As `transformers` builds the model, which it does again for each block alone."""

        def construct(kept: Container[int | None]) -> tuple[nn.Module, dict[nn.Module, int]]:
            """Layers are numbered as they get their first weight, when they have no name yet."""
            numbers = {}

            def place(layer: nn.Module, _name: str, weight: nn.Parameter) -> Any:
                is_kept = numbers.setdefault(layer, len(numbers)) in kept
                return weight if is_kept or weight.is_meta else nn.Parameter(weight.to("meta"))

            with nn.modules.module.register_module_parameter_registration_hook(place):
                return self.construct(), numbers

        net, numbers = construct(kept=())
        layers = [(block_of(f"{path}."), numbers.get(part)) for path, part in net.named_modules()]

        @lru_cache(1)
        def draw(block: str) -> dict[str, Tensor]:
            with seeded(zlib.crc32(f"{seed} {block}".encode())):
                return construct([n for own, n in layers if own == block])[0].state_dict()

        return self.computed(lambda name: draw(block_of(name))[name])

    def from_disk(self, on_disk: Weights) -> Weights:
        """Follows `transformers`' own rules, which rename tensors and fuse those of experts."""
        net, loading = self.net, core_model_loading
        rules = conversion_mapping.get_model_conversion_mapping(net)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        ignored = [r"rotary_emb\.inv_freq", *net._keys_to_ignore_on_load_unexpected]
        wanted, weights, sources = net.state_dict(), {}, {}
        for key in sorted(on_disk, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, renamings, converters, net.base_model_prefix, wanted
            )
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name not in wanted and (self._is_part or any(re.search(p, name) for p in ignored)):
                continue
            if pattern is None:
                weights[name] = on_disk[key]
            else:
                sources.setdefault(name, []).append((key, pattern))

        def convert(name: str, read: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
            rule: Any = copy.deepcopy(by_pattern[sources[name][0][1]])
            for key, pattern in sources[name]:
                rule.add_tensor(name, key, pattern, partial(read, on_disk[key]))
            results = rule.convert(name, model=net, config=net.config)
            return {n: r[0] if isinstance(r, list) else r for n, r in results.items()}

        def converted(name: str, result: str) -> Tensor:
            return convert(name, Stored.whole)[result]

        for name in sources:
            shapes = convert(name, lambda stored: torch.empty(stored.shape, device="meta"))
            for result, tensor in shapes.items():
                weights[result] = Stored.computed(tensor.shape, partial(converted, name, result))
        return super().from_disk(weights)

    def to_disk(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return core_model_loading.revert_weight_conversion(self.net, super().to_disk(tensors))


def read_config(fields: Mapping[str, Any]) -> Any:
    if "quantization_config" in fields:
        raise UserError("The model is quantized. Use a 16 or 32-bit copy of it.")
    config_class = _config_class(fields)
    try:
        # JSON has no infinity, so files spell it otherwise. This also copies the fields.
        config = config_class.from_dict(config_class._decode_special_floats(dict(fields)))
    except Exception as error:  # validators raise classes of their own
        raise UserError(f"transformers refuses the model's config: {error}") from error
    may_be_encoder = config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = may_be_encoder and not getattr(config, "is_decoder", True)
    if config.is_encoder_decoder or is_encoder or config.model_type in _SEE_ALL_INPUT:
        raise UserError(f"model_type={config.model_type} is not a causal language model.")
    return config


def known_fields(fields: Mapping[str, Any]) -> set[str]:
    config_class = _config_class(fields)
    known = {*config_class().to_dict(), *config_class.attribute_map}
    if "rope_parameters" in known:
        known |= {"rope_theta", "rope_scaling", "partial_rotary_factor"}
    known |= {*inspect.signature(config_class).parameters, "torch_dtype", "output_router_logits"}
    return known


def _config_class(fields: Mapping[str, Any]) -> Any:
    kind = fields["model_type"]
    if kind == "mistral" and "layer_types" in fields:  # as `AutoConfig` has it
        kind = "ministral"
    if kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
        if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return config_class
        raise UserError(f"model_type={kind} is not a causal language model.")
    if "auto_map" in fields:
        raise UserError(
            f"model_type={kind} needs code from the model's repository, which is never run. "
            "Upgrade transformers, or read that code and name its class in model.implementation."
        )
    raise UserError(
        f"transformers {transformers.__version__} has no model_type={kind}. Check the config, or "
        "upgrade transformers."
    )


def _construct(config: Any) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
    )
