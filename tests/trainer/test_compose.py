from pathlib import Path

import pytest

from myelin.common.errors import UserError
from myelin.trainer.settings.compose import compose, load, sweep, to_yaml
from myelin.trainer.settings.recipes import recipe_names


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_composes_and_survives_a_round_trip(recipe):
    config = compose([f"recipe={recipe}"])
    Path("config.yaml").write_text(to_yaml(config))
    assert load(Path("config.yaml")) == config


def test_a_config_that_the_first_release_saved_still_loads_and_hashes_alike():
    """Once released, never edit that file: `load` must learn to read a setting that is removed."""
    config = load(Path(__file__).with_name("first_config.yaml"))
    name, config.run.dir = config.run.dir, None
    config.complete()
    assert config.run.dir == name


def test_a_group_on_the_command_line_wins_over_the_recipe():
    assert compose(["recipe=mlp"]).optimizer.name == "sgd"
    assert compose(["optimizer=muon", "recipe=mlp"]).optimizer.name == "muon"
    data = compose(["recipe=llama8b", "data=synthetic"]).data
    assert (data.synthetic, data.path, data.seq_len) == (True, None, 8192)


@pytest.mark.parametrize(
    "path", ["données/été 1.txt", "a=b/c,d", "007", "it's $HOME $(x)", "C:\\x\\", "*.txt", "true"]
)
def test_paths_work_as_typed(path):
    config = compose([f"data.path={path}", f"run.dir={path}"])
    Path("config.yaml").write_text(to_yaml(config))
    assert config.data.path == config.run.dir == load(Path("config.yaml")).data.path == path


def test_the_run_folder_follows_the_experiment_and_not_how_it_is_run():
    def folder(overrides):
        return compose(overrides.split()).run.dir

    same = "device=cpu compile=true parallel.tp=2 train.micro_batch=1 train.recompute=full"
    assert folder(f"{same} log.every=3 train.stop_at=2 precision=bf16 seed=0") == folder("")
    assert folder("data.path=x") == folder("data.path=x/") == folder("data.path=./x")
    others = [
        "",
        "seed=1",
        "train.global_batch=3",
        "optimizer.lr=1",
        "optimizer=sgd",
        "data.path=x",
    ]
    others += ["train.steps=7", "schedule.floor=0", "model.config.hidden_size=64", "precision=fp8"]
    assert len({folder(overrides) for overrides in others}) == len(others)


def test_a_users_recipe_builds_on_a_shipped_one():
    Path("my recipes/recipe").mkdir(parents=True)
    Path("my recipes/recipe/mine.yaml").write_bytes(
        b"\xef\xbb\xbfdefaults: [llama1b, _self_]\r\ntrain:\r\n  steps: 5\r\n"
    )
    config = compose(["recipe=mine"], "my recipes")
    assert (config.train.steps, config.model.config["hidden_size"]) == (5, 2048)

    Path("my recipes/recipe/mine.yaml").write_text("train:\n  stepz: 5\n")
    with pytest.raises(UserError, match=r"no setting 'train.stepz'. Did you mean train.steps\?"):
        compose(["recipe=mine"], "my recipes")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trian.steps=5", "Did you mean train.steps?"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("learning_rate=1", "Did you mean optimizer.lr"),
        ("train.batch_size=4", "Did you mean train.global_batch or train.micro_batch?"),
        ("model=llama8b", "Did you mean model.config or model.pretrained"),
        ("colour=red", "'colour'. --cfg job lists them all."),
        ("data=my_texts", "A corpus goes in data.path."),
        ("run.dir=", "run.dir= has no value"),
        ("recipe=mine", "give --config-dir DIR"),
        ("recipe=lama8b", "Did you mean llama8b?"),
        ("train.steps=many", "train.steps is not valid"),
        ("train.steps=0", "train.steps=0 is too small"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("optimizer=adam", "adamw, muon, sgd"),
        ("device=tpu", "Choose from auto, cpu, cuda, neuron"),
        ("llama8b", "Write KEY=VALUE"),
        ("seed=1,2", "--multirun"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(override, message):
    with pytest.raises(UserError) as mistake:
        compose([override])
    assert message in str(mistake.value)


def own_recipes(**texts):
    Path("recipe").mkdir()
    for name, text in texts.items():
        Path(f"recipe/{name}.yaml").write_text(text)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine", "train.steps: 7", "mine.yaml: write each setting under its section"),
        ("mine", "optimizer: muon", "as in\noptimizer:\n  name: ..."),
        ("mine", "- a list", "write each setting under its section"),
        ("mine", "train:\n\tsteps: 7", 'mine.yaml", line 2'),
        ("mine", "defaults: [tinny]", "There is no config 'recipe/tinny'"),
        ("mine", "defaults: [sft]\nmodel: {config: a/b}", "brings its own shape"),
        ("tiny", "train: {steps: 7}", "has the name of a shipped recipe"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(name, text, message):
    own_recipes(**{name: text})
    with pytest.raises(UserError) as mistake:
        compose([f"recipe={name}"], ".")
    assert message in str(mistake.value)


def test_the_length_that_was_stated_last_counts():
    own_recipes(short="defaults: [sft]\ntrain: {steps: 1000}", more="defaults: [short, _self_]")
    lengths = {
        "recipe=more": (1000, None),
        "recipe=sft +train.steps=5": (5, None),
        "recipe=more train.epochs=2": (1000, 2),
        "recipe=lora": (1000, 3),
    }
    for words, length in lengths.items():
        train = compose(words.split(), ".").train
        assert (train.steps, train.epochs) == length, words


def test_a_tokenizer_stays_only_if_stated_with_the_weights_or_after_them():
    own_recipes(mine="defaults: [tiny]\ndata: {tokenizer: c/d}")
    assert compose(["recipe=mine", "model.pretrained=a/b"], ".").data.tokenizer == "a/b"
    assert compose(["recipe=llama1b", "model.pretrained=a/b"]).data.tokenizer == "a/b"
    assert compose(["data.tokenizer=c/d", "model.pretrained=a/b"]).data.tokenizer == "c/d"


def test_a_typed_shape_is_never_dropped_for_a_recipes_pretrained_model():
    with pytest.raises(UserError, match="brings its own shape"):
        compose(["recipe=sft", "model.config=other/model"])


def test_published_weights_inherit_neither_the_tokenizer_nor_the_rate_of_tiny():
    Path("recipe").mkdir()
    Path("recipe/mine.yaml").write_text("defaults: [tiny, _self_]\nmodel:\n  pretrained: a/b\n")
    for config in (compose(["recipe=mine"], "."), compose(["model.pretrained=a/b"])):
        assert (config.data.tokenizer, config.optimizer.lr) == ("a/b", 1e-4)
    assert compose(["model.pretrained=null"]).data.tokenizer == "bytes"


def test_large_recipes_save_often_but_not_on_synthetic_data():
    assert compose(["recipe=llama70b"]).checkpoint.every == 20
    assert compose(["recipe=llama70b", "data=synthetic"]).checkpoint.every == 0


def test_a_sweep_is_the_product_of_its_axes():
    assert sweep(["seed=range(1,3)", "data.path=é a,b", "train.steps=4"]) == [
        [f"seed={seed}", f"data.path={path}", "train.steps=4"]
        for seed in (1, 2)
        for path in ("é a", "b")
    ]
