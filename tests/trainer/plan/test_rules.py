"""Each rule, broken in a user's own model, is caught at the line that breaks it."""

import inspect
from pathlib import Path

import pytest

from myelin.trainer.plan.planner import make_plan
from myelin.trainer.plan.rules import RULES
from myelin.trainer.settings.compose import compose
from tests.support.ranks import run_ranks
from tests.trainer.plan import planted

MODELS = {
    "Clean": [],
    "Operators": [planted.Operators],
    "Attention": [planted.Attention],
    "Collectives": [planted.Collectives],
    "ShapeFromData": [planted.ShapeFromData],
    "Compiled": [planted.Part],
    "GraphBreak": [planted.BreakingPart],
}


def marked(*classes):
    found = set()
    for own in classes:
        lines, first = inspect.getsourcelines(own)
        for number, line in enumerate(lines, first):
            found |= {(rule, f"planted.py:{number}") for rule in line.partition("#")[2].split()}
    return found


def breaches(name, instance="trn2.3xlarge"):
    Path("recipe").mkdir()
    Path("recipe/own.yaml").write_text("# @package _global_\ndata: {synthetic: true}\n")
    ranks = 4 if name == "Collectives" else 1
    overrides = ["recipe=own", f"model.implementation={planted.__name__}:{name}"]
    overrides += [f"cluster.instance={instance}", f"cluster.ranks_per_node={ranks}"]
    overrides += [f"compile={name in ('Compiled', 'GraphBreak')}", f"train.global_batch={ranks}"]
    plan = make_plan(compose(overrides, "."))
    assert bool(plan.problems) == bool(plan.breaches)
    return {(breach.rule, Path(breach.source).name) for breach in plan.breaches}


@pytest.mark.parametrize("name", MODELS)
def test_planted_breaches_are_caught_at_their_lines(name):
    assert run_ranks(1, breaches, name) == [marked(*MODELS[name])]


def test_every_rule_is_planted():
    assert {rule for own in MODELS.values() for rule, _ in marked(*own)} == RULES.keys()


@pytest.mark.parametrize(("name", "rules"), [("Collectives", {"order"}), ("ShapeFromData", set())])
def test_a_gpu_is_held_only_to_what_would_hang_or_fail(name, rules):
    (found,) = run_ranks(1, breaches, name, "p5.48xlarge")
    assert {rule for rule, _ in found} == rules
