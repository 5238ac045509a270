"""A config's field is implemented, or sends the model to transformers, or is refused."""

import json
import subprocess
import sys

import pytest

from myelin.common.errors import UserError
from myelin.models.build import build_model
from myelin.models.config import ModelConfig
from myelin.models.families import FAMILIES
from myelin.models.kernels.choice import Kernels
from myelin.models.shape import native_lacks, read_shape, spelled_out
from myelin.trainer.settings.compose import compose
from tests.support.published import NATIVE, SIZES

LLAMA = SIZES | {"model_type": "llama"}
QWEN = SIZES | {"model_type": "qwen2", "use_sliding_window": True}


def build(config):
    return build_model(config, 16, Kernels(), 258)


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_are_those_of_transformers(family):
    from transformers import AutoConfig

    sizes = {"vocab_size": 9, "hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 2}
    fields = sizes | {"model_type": family, "num_attention_heads": 64}
    theirs = json.loads(AutoConfig.for_model(**fields).to_json_string())
    assert read_shape(theirs) == read_shape(fields)
    for name, value in spelled_out(fields, 1).items():
        assert value is None or theirs.get(name) in (value, None), name


@pytest.mark.parametrize("name", NATIVE)
def test_a_config_for_longer_text_is_the_same_model(name):
    fields = SIZES | NATIVE[name]
    if fields.get("rope_scaling", {}).get("rope_type") == "yarn":
        fields["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0}
    longer = spelled_out(fields, 999)
    assert longer["max_position_embeddings"] == 999
    assert read_shape(longer) == read_shape(fields)


@pytest.mark.parametrize(
    ("fields", "lack"),
    [
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act=gelu"),
        (LLAMA | {"attention_dropout": 0.1}, "attention_dropout=0.1"),
        (LLAMA | {"sliding_window": 4}, "sliding_window=4"),
        (LLAMA | {"logit_scale": 2}, "logit_scale=2"),
        (
            LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "rope_scaling.rope_type=dynamic",
        ),
        (LLAMA | {"rope_parameters": {"factor": 2.0}}, "rope_scaling.factor=2.0"),
        (QWEN | {"max_window_layers": 1}, "a sliding window on only some layers"),
        (SIZES | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        (SIZES | {"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "decoder_sparse_step=2"),
    ],
)
def test_a_field_that_we_lack_is_left_to_transformers(fields, lack, tmp_path):
    assert native_lacks(fields) == [lack]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    description = build(ModelConfig(str(tmp_path))).description
    assert description.startswith("transformers'") and lack in description
    with pytest.raises(UserError, match="does not implement"):
        build(ModelConfig(str(tmp_path), implementation="native"))


def test_a_window_on_every_layer_of_qwen_is_native():
    assert read_shape(QWEN | {"max_window_layers": 0, "sliding_window": 7}).window == 7
    assert read_shape(QWEN | {"max_window_layers": 2}).window is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.config.hiden_size=64", "Did you mean hidden_size"),
        ("recipe=llama8b model.config.rope_scaling.facter=2", "Did you mean rope_scaling.factor"),
        ("model.config={model_type:gpt2}", "has no field '.*' for model_type=gpt2"),
        ("recipe=mlp model.config.width=3", "no field 'width' for model_type=mlp"),
        ("recipe=mlp model.config.hidden_size=0", "above 0"),
        ("model.config.model_type=[llama]", "has no model_type"),
        ("model.config.hidden_size=wide", "hidden_size is 'wide'"),
        ("model.config.num_hidden_layers=0", "above 0"),
        ("model.config.num_key_value_heads=3", "must divide"),
        ("model.config.hidden_size=130", "even width"),
        ("model.config.tie_word_embeddings=sure", "true or false"),
        ("model.config.rope_scaling={rope_type:linear}", "factor is missing"),
        ("model.config.model_type=lama", "no model_type=lama"),
        ("model.config.model_type=t5", "not a causal language model"),
        ("model.implementation=hf", "Use auto, native"),
    ],
)
def test_a_slip_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        build(compose(overrides.split()).model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "never run"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "bert"}, "not a causal language model"),
        ({"model_type": "cpmant"}, "not a causal language model"),
        (LLAMA | {"is_causal": False}, "later tokens"),
        (
            SIZES | {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            "later tokens",
        ),
        (SIZES, "no model_type"),
        ([], "JSON object"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(fields, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(UserError, match=message):
        build(ModelConfig(str(tmp_path)))


def test_qwen3_8b_has_the_published_size():
    assert build(compose(["recipe=qwen3_8b"]).model).parameter_count() == 8_190_735_360


def test_a_native_config_needs_no_transformers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    script = (
        "import sys; from myelin.models import build, config;"
        "build.build_model(config.ModelConfig('.'), 8, build.Kernels(), 0);"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
