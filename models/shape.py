"""The decoder's shape, read from the fields of a Hugging Face `config.json`.

Every field is implemented, or known to leave the computation alone, or reported as lacking.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..common.errors import UserError, suggest
from .families import FAMILIES, SHARED_DEFAULTS, Family


@dataclass(frozen=True)
class Experts:
    count: int
    active: int  # for each token
    width: int
    normalize: bool  # the chosen experts' weights add up to 1
    balance: float  # weight of the load-balancing loss


@dataclass(frozen=True)
class Shape:
    family: str
    vocab_size: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    norm_eps: float
    rope: Mapping[str, Any]
    tied: bool
    init_std: float
    activation: str = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    ffn_bias: bool = False
    qk_norm: bool = False
    window: int | None = None  # the positions that a token sees, its own included
    experts: Experts | None = None


class NotNative(UserError):
    """The native decoder does not implement the config's `lacks`."""

    def __init__(self, lacks: Iterable[str]) -> None:
        self.lacks = list(lacks)
        super().__init__(f"The native decoder does not implement {', '.join(self.lacks)}.")


_REQUIRED = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    "num_attention_heads",
}
# These describe the file, the tokenizer or the calling convention.
_INERT = {
    *("model_type", "architectures", "transformers_version", "_name_or_path", "torch_dtype"),
    *("dtype", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "pretraining_tp"),
    *("output_router_logits", "max_window_layers", "is_llama_config", "transformers.js_config"),
    *("_attn_implementation_autoset", "unsloth_fixed", "unsloth_version"),
}
# The values at which a feature that we lack is switched off.
_SWITCHED_OFF = {
    "attention_dropout": (0, None),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], None),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# By type: the parameters that it needs, and those that it may have.
_ROPES = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (_ORIGINAL_LENGTH,)),
    "yarn": (
        ("factor",),
        (
            *(_ORIGINAL_LENGTH, "attention_factor", "mscale", "mscale_all_dim"),
            *("beta_fast", "beta_slow", "truncate"),
        ),
    ),
}


def read_shape(given: Mapping[str, Any]) -> Shape:
    if given.get("model_type") not in FAMILIES:
        raise NotNative([f"model_type={given.get('model_type')}"])
    family = FAMILIES[given["model_type"]]
    fields = {**SHARED_DEFAULTS, **family.defaults, **given}
    if lacks := _lacks(fields, family):
        raise NotNative(lacks)

    width, heads = _size(fields, "hidden_size"), _size(fields, "num_attention_heads")
    kv_heads = _size(fields, "num_key_value_heads", heads)
    head_dim = _size(fields, "head_dim", width // heads)
    if heads % kv_heads:
        raise UserError(
            f"The model's num_key_value_heads, {kv_heads}, must divide its "
            f"num_attention_heads, {heads}."
        )
    if head_dim % 2 or (fields["head_dim"] is None and width % heads):
        raise UserError(
            f"The model's heads must have an even width, not {fields['head_dim'] or width / heads}."
            " Change hidden_size, num_attention_heads or head_dim."
        )
    attention_bias = _switch(fields, "attention_bias")
    return Shape(
        family=fields["model_type"],
        vocab_size=_size(fields, "vocab_size"),
        width=width,
        depth=_size(fields, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn_width=_size(fields, "intermediate_size"),
        norm_eps=_number(fields, "rms_norm_eps"),
        rope=_checked_rope(fields),
        tied=_switch(fields, "tie_word_embeddings"),
        init_std=_number(fields, "initializer_range"),
        activation=family.activation,
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        ffn_bias=_switch(fields, "mlp_bias"),
        qk_norm=family.qk_norm,
        window=_windows(fields).pop(),
        experts=_experts(fields) if "num_experts" in family.defaults else None,
    )


def refuse_unknown_fields(given: Mapping[str, Any]) -> None:
    """For a config that the user typed, where a field of no meaning is a slip."""
    if family := FAMILIES.get(given.get("model_type", "")):
        rope = _rope(SHARED_DEFAULTS | dict(given))
        groups = [("model.config", given, _known_fields(family))]
        if rope["rope_type"] in _ROPES:
            groups.append((f"{rope['rope_type']} RoPE", rope, _known_rope_fields(rope)))
        for owner, names, known in groups:
            for name in sorted(names.keys() - known):
                raise UserError(
                    f"{owner} has no field '{name}' for model_type={given['model_type']}. "
                    f"{suggest(name, known)}"
                )


def spelled_out(given: Mapping[str, Any], trained_length: int) -> dict[str, Any]:
    """The same config for any reader: it leans on no default, and has RoPE in the older form.

    Servers refuse text longer than `max_position_embeddings`, so that covers `trained_length`.
    """
    shape, family = read_shape(given), FAMILIES[given["model_type"]]
    fields = {**SHARED_DEFAULTS, **family.defaults, **given}
    rope = dict(shape.rope)
    fields |= {
        "hidden_act": shape.activation,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": max(fields["max_position_embeddings"], trained_length),
        "rope_theta": float(rope.pop("rope_theta")),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }
    if shape.experts:
        fields["num_experts"] = shape.experts.count
    for other_form in ("rope_parameters", "num_local_experts"):
        fields.pop(other_form, None)
    return fields


def _known_fields(family: Family) -> set[str]:
    return {*_REQUIRED, *SHARED_DEFAULTS, *family.defaults, *_INERT, *_SWITCHED_OFF, "hidden_act"}


def _known_rope_fields(rope: Mapping[str, Any]) -> set[str]:
    needed, optional = _ROPES[rope["rope_type"]]
    return {"rope_type", "rope_theta", "partial_rotary_factor", *needed, *optional}


def _lacks(fields: Mapping[str, Any], family: Family) -> list[str]:
    def unmet(values: Mapping[str, Any], known: set[str]) -> list[str]:
        allowed = _SWITCHED_OFF | {"hidden_act": (family.activation,)}
        return [
            name if isinstance(value, Mapping | list) else f"{name}={value}"
            for name, value in values.items()
            if (value not in allowed[name] if name in allowed else name not in known)
            and value is not None
        ]

    lacks, rope = unmet(fields, _known_fields(family)), _rope(fields)
    if rope["rope_type"] in _ROPES:
        lacks += [f"RoPE's {lack}" for lack in unmet(rope, _known_rope_fields(rope))]
    else:
        lacks.append(f"rope_type={rope['rope_type']}")
    if not lacks and len(_windows(fields)) > 1:
        lacks.append("a sliding window on only some layers")
    return lacks


def _rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Both the fields of transformers 4 and those of 5, with its order of precedence."""
    stated = fields["rope_scaling"] or fields["rope_parameters"] or {}
    if not isinstance(stated, Mapping):
        raise UserError(f"The model's RoPE scaling must be a mapping of fields, not {stated!r}.")
    rope = {"rope_theta": fields["rope_theta"], **stated}
    return {"rope_type": rope.pop("type", "default")} | rope


def _checked_rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    rope = {name: value for name, value in _rope(fields).items() if value is not None}
    needed, optional = _ROPES[rope["rope_type"]]
    if _ORIGINAL_LENGTH in optional:
        rope.setdefault(_ORIGINAL_LENGTH, _size(fields, "max_position_embeddings"))
    for name in ("rope_theta", *needed):
        if not _number(rope, name):
            raise UserError(f"The model's {name} must be more than 0.")
    return rope


def _windows(fields: Mapping[str, Any]) -> set[int | None]:
    """The windows of the layers. None stands for full attention."""
    if fields.get("sliding_window") is None or not fields.get("use_sliding_window", True):
        return {None}
    window = _size(fields, "sliding_window")
    if "layer_types" not in FAMILIES[fields["model_type"]].defaults:
        return {window}
    if fields["layer_types"]:
        return {window if kind == "sliding_attention" else None for kind in fields["layer_types"]}
    layers = range(_size(fields, "num_hidden_layers"))
    return {window if layer >= fields["max_window_layers"] else None for layer in layers}


def _experts(fields: Mapping[str, Any]) -> Experts:
    count = _size(fields, "num_local_experts", _size(fields, "num_experts"))
    active = _size(fields, "num_experts_per_tok")
    if active > count:
        raise UserError(
            f"The model's num_experts_per_tok, {active}, is more than its num_experts, {count}."
        )
    return Experts(
        count,
        active,
        width=_size(fields, "moe_intermediate_size"),
        normalize=_switch(fields, "norm_topk_prob"),
        balance=_number(fields, "router_aux_loss_coef"),
    )


def _size(fields: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = default if fields.get(name) is None else fields[name]
    if type(value) is not int or value < 1:
        raise _invalid(name, value, "a whole number above 0")
    return value


def _number(fields: Mapping[str, Any], name: str) -> float:
    value = fields.get(name)
    if not isinstance(value, int | float) or not value >= 0:
        raise _invalid(name, value, "a number, and not negative")
    return float(value)


def _switch(fields: Mapping[str, Any], name: str) -> bool:
    if fields.get(name) not in (True, False, None):
        raise _invalid(name, fields[name], "true or false")
    return bool(fields.get(name))


def _invalid(name: str, value: Any, wanted: str) -> UserError:
    found = "is missing" if value is None else f"is {value!r}"
    return UserError(f"The model's {name} {found}. It must be {wanted}.")
