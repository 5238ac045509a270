"""The decoder's shape, read from the fields of a Hugging Face `config.json`.

Every field is implemented, or known to leave the computation alone, or reported as lacking.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.errors import UserError
from .families import FAMILIES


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
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_FACTORS = ("factor", "low_freq_factor", "high_freq_factor")  # these have no default
_YARN = ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate")
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": (*_FACTORS, _ORIGINAL_LENGTH),
    "yarn": ("factor", *_YARN, _ORIGINAL_LENGTH),
}
# Fields that are implemented only at these values.
_ONLY = {
    "attention_dropout": [0],
    "partial_rotary_factor": [1],
    "rope_scaling.partial_rotary_factor": [1],
    "rope_scaling.rope_type": list(_ROPE_FIELDS),
    "rope_interleaved": [False],
    "use_mrope": [False],
    "decoder_sparse_step": [1],
    "mlp_only_layers": [[]],
}
_KINDS = {
    int: ("a whole number above 0", lambda value: type(value) is int and value > 0),
    float: ("a number, and not negative", lambda value: type(value) in (int, float) and value >= 0),
    bool: ("true or false", lambda value: value in (True, False, None)),
}


def read_shape(given: Mapping[str, Any]) -> Shape:
    if lacks := native_lacks(given):
        raise UserError(f"The native decoder does not implement {', '.join(lacks)}.")
    family, fields = FAMILIES[given["model_type"]], _with_defaults(given)
    width, heads = read_field(fields, "hidden_size"), read_field(fields, "num_attention_heads")
    kv_heads = read_field(fields, "num_key_value_heads", default=heads)
    head_dim = read_field(fields, "head_dim", default=width // heads)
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
    rope, attention_bias = _rope(fields), read_field(fields, "attention_bias", bool)
    for name in ("rope_theta", *_ROPE_FIELDS[rope["rope_type"]]):
        if name in ("rope_theta", _ORIGINAL_LENGTH, *_FACTORS) and not read_field(
            rope, name, float
        ):
            raise UserError(f"The model's {name} must be more than 0.")
    return Shape(
        family=fields["model_type"],
        vocab_size=read_field(fields, "vocab_size"),
        width=width,
        depth=read_field(fields, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn_width=read_field(fields, "intermediate_size"),
        norm_eps=read_field(fields, "rms_norm_eps", float),
        rope=rope,
        tied=read_field(fields, "tie_word_embeddings", bool),
        init_std=read_field(fields, "initializer_range", float),
        activation=family.activation,
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        ffn_bias=read_field(fields, "mlp_bias", bool),
        qk_norm=family.qk_norm,
        window=_windows(fields).pop(),
        experts=_experts(fields) if "num_experts" in family.defaults else None,
    )


def native_lacks(given: Mapping[str, Any]) -> list[str]:
    """What the config asks for and the decoder does not implement."""
    if not (family := FAMILIES.get(given["model_type"])):
        return [f"model_type={given['model_type']}"]
    stated, known = stated_and_known(given)
    only = _ONLY | {"hidden_act": [family.activation]}
    lacks = [
        name if isinstance(value, Mapping | list) else f"{name}={value}"
        for name, value in stated.items()
        if value is not None and (value not in only[name] if name in only else name not in known)
    ]
    if not lacks and len(_windows(_with_defaults(given))) > 1:
        return ["a sliding window on only some layers"]
    return lacks


def stated_and_known(given: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The config's fields, RoPE's as `rope_scaling.NAME`, and the names that its family has."""
    rope = _rope(_with_defaults(given))
    of_rope = ("rope_theta", *_ROPE_FIELDS.get(rope["rope_type"], rope))
    known = {*_REQUIRED, *_INERT, *_ONLY, "hidden_act", *FAMILIES[given["model_type"]].defaults}
    stated = {**given, **{f"rope_scaling.{name}": value for name, value in rope.items()}}
    return stated, known | {f"rope_scaling.{name}" for name in of_rope}


def spelled_out(given: Mapping[str, Any], trained_length: int) -> dict[str, Any]:
    """The same config for any reader: it leans on no default, and has RoPE in the older form.

    Servers refuse text longer than `max_position_embeddings`, so that covers `trained_length`.
    """
    shape, fields = read_shape(given), _with_defaults(given)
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
    return {n: v for n, v in fields.items() if n not in ("rope_parameters", "num_local_experts")}


def _with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    return {**FAMILIES[given["model_type"]].defaults, **given}


def _rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Both the fields of transformers 4 and those of 5, with its order of precedence."""
    stated = fields["rope_scaling"] or fields["rope_parameters"] or {}
    if not isinstance(stated, Mapping):
        raise UserError(f"The model's RoPE scaling must be a mapping of fields, not {stated!r}.")
    rope = {name: value for name, value in stated.items() if value is not None}
    rope = {"rope_type": rope.pop("type", "default"), "rope_theta": fields["rope_theta"]} | rope
    if _ORIGINAL_LENGTH in _ROPE_FIELDS.get(rope["rope_type"], ()):
        rope.setdefault(_ORIGINAL_LENGTH, fields["max_position_embeddings"])
    return rope


def _windows(fields: Mapping[str, Any]) -> set[int | None]:
    """The windows of the layers. None stands for full attention."""
    if fields.get("sliding_window") is None or not fields.get("use_sliding_window", True):
        return {None}
    window = read_field(fields, "sliding_window")
    if "layer_types" not in FAMILIES[fields["model_type"]].defaults:
        return {window}
    if fields["layer_types"]:
        return {window if kind == "sliding_attention" else None for kind in fields["layer_types"]}
    layers = range(read_field(fields, "num_hidden_layers"))
    return {window if layer >= fields["max_window_layers"] else None for layer in layers}


def _experts(fields: Mapping[str, Any]) -> Experts:
    count = read_field(fields, "num_local_experts", default=read_field(fields, "num_experts"))
    active = read_field(fields, "num_experts_per_tok")
    if active > count:
        raise UserError(
            f"The model's num_experts_per_tok, {active}, is more than its num_experts, {count}."
        )
    return Experts(
        count,
        active,
        width=read_field(fields, "moe_intermediate_size"),
        normalize=read_field(fields, "norm_topk_prob", bool),
        balance=read_field(fields, "router_aux_loss_coef", float),
    )


def read_field(fields: Mapping[str, Any], name: str, kind: type = int, default: Any = None) -> Any:
    value = default if fields.get(name) is None else fields[name]
    wanted, is_valid = _KINDS[kind]
    if not is_valid(value):
        found = "is missing" if value is None else f"is {value!r}"
        raise UserError(f"The model's {name} {found}. It must be {wanted}.")
    return kind(value)
