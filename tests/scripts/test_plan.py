"""`myelin plan`, as a user runs it."""

import json

import pytest

from myelin.trainer.settings.recipes import recipe_names
from tests.support.ranks import myelin

GIB = 2**30
SHALLOW = ["recipe=llama8b", "model.config.num_hidden_layers=2", "parallel.tp=4", "compile=false"]
# The Trn2 cluster that docs/planning.md states for each recipe.
CLUSTERS = {
    "mlp": "cluster.instance=trn2.3xlarge",
    "tiny": "cluster.instance=trn2.3xlarge",
    "sft": "cluster.instance=trn2.3xlarge train.global_batch=4",
    "lora": "cluster.instance=trn2.3xlarge train.global_batch=4",
    "smollm135m": "cluster.instance=trn2.3xlarge",
    "llama1b": "cluster.nodes=1",
    "llama8b": "cluster.nodes=1",
    "llama8b_long": "cluster.nodes=1",
    "qwen3_8b": "cluster.nodes=1",
    "qwen3_moe": "cluster.nodes=2",
    "llama70b": "cluster.nodes=4",
}


def planned(*words):
    finished = myelin("plan", "--json", *words, check=False)
    document = json.loads(finished.output[finished.output.index("{") :])
    assert finished.code == (0 if document["passes"] else 1)
    return document


def test_the_report_needs_neither_tokenizer_nor_corpus():
    words = [*SHALLOW, "cluster.nodes=2", "data.isolate_documents=true", "--price", "30"]
    output = myelin("plan", *words, env={"HF_HUB_OFFLINE": 1}).output
    for text in (
        "llama8b on 2 x trn2.48xlarge: 128 ranks of 24 GiB",
        "FSDP 32 x TP 4: legal",
        "with masked attention",
        "total network",
        "total within a chip",
        "an estimate and not a measurement",
        "for the run",
        "PASSES",
    ):
        assert text in output


def test_a_run_that_does_not_fit_fails_with_its_memory():
    words = ["cluster.instance=trn2.3xlarge", "train.global_batch=64", "train.micro_batch=64"]
    document = planned(*SHALLOW, *words)
    assert "does not fit" in document["refusals"][0]
    assert sum(document["memory"]["by_kind"].values()) == document["memory"]["peak"] > 24 * GIB


def test_a_run_far_past_fitting_is_refused_without_a_trace():
    document = planned(*SHALLOW, "train.global_batch=1000000000", "train.micro_batch=10000000")
    assert document["memory"] is None
    assert "Use a smaller train.micro_batch" in document["refusals"][0]


@pytest.mark.parametrize("nodes", [3, pytest.param(7, marks=pytest.mark.slow)])
def test_uneven_and_empty_shards_are_no_breach_of_order(nodes):
    words = [f"cluster.nodes={nodes}", "model.config.vocab_size=50257", "train.global_batch=48"]
    assert planned(*SHALLOW, *words)["breaches"] == []


def test_a_mesh_that_the_chips_cannot_form_fails():
    document = planned("recipe=llama8b", "parallel.tp=4", "parallel.replicate=2")
    assert document["setup"] is None
    assert "which are not linked to each other" in document["refusals"][0]


def test_graphs_are_counted_once_for_all_blocks():
    document = planned("recipe=tiny", "data=synthetic", "cluster.ranks_per_node=1")
    graphs = [(graph["name"], graph["direction"]) for graph in document["graphs"]]
    assert graphs == [("Block", "forward"), ("ChunkLoss", "inference"), ("Block", "backward")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cluster.instance=trn2.48xlrge", "Did you mean trn2.48xlarge?"),
        ("cluster.instance=trn1.32xlarge", "Trn2 and Trn3 only"),
        ("cluster.instance=trn2.3xlarge cluster.nodes=2", "no network"),
        ("cluster.instance=p5.48xlarge device=neuron", "does not match"),
        ("cluster.ranks_per_node=65", "trn2.48xlarge has 64"),
        ("cluster.nodes=1000000", "64,000,000 ranks. Use at most"),
        ("--efficiency 40", "as in 0.35"),
        ("--price nan", "more than 0"),
    ],
)
def test_a_mistake_gets_one_message(words, message):
    finished = myelin("plan", *words.split(), check=False)
    assert finished.code == 2
    assert message in finished.output
    assert "Traceback" not in finished.output


def test_search_ranks_settings_that_a_run_accepts():
    words = ["recipe=llama1b", "cluster.nodes=2", "model.config.num_hidden_layers=4"]
    words += ["compile=false", "parallel.pp=1", "--price", "36"]
    options = planned(*words, "--search")["options"]
    times = [option["estimate"]["step_s"] for option in options]
    assert len(options) > 3
    assert times == sorted(times)
    assert {option["setup"]["degrees"]["pp"] for option in options} == {1}
    assert options[0]["estimate"]["step_cost"] == pytest.approx(times[0] * 2 * 36 / 3600)
    document = planned(*words, *options[-1]["overrides"])
    assert document["passes"]
    assert {key: document[key] for key in ("setup", "estimate")}.items() <= options[-1].items()


def test_search_fails_where_nothing_fits():
    words = ["recipe=llama8b", "cluster.instance=trn2.3xlarge", "--search"]
    finished = myelin("plan", *words, check=False)
    assert finished.code == 1
    assert "Nothing fits" in finished.output


def test_every_recipe_has_a_stated_cluster():
    assert sorted(CLUSTERS) == recipe_names()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", CLUSTERS)
def test_every_recipe_passes_on_trn2(recipe):
    document = planned(f"recipe={recipe}", *CLUSTERS[recipe].split())
    assert document["refusals"] == document["breaches"] == []
    if recipe == "llama8b":  # all 32 layers ran, as one rank of 64
        weights = document["memory"]["by_kind"]["weights"]
        assert weights == pytest.approx(4 * 8.03e9 / 64, rel=0.01)
        gathers = next(row for row in document["collectives"] if row["axis"] == "fsdp")
        assert gathers["calls"] > 32 * document["setup"]["accumulation"]
