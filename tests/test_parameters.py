"""Parameters as people type them, and which of them are in a key."""

import pytest

from prefect_finetune import keys
from prefect_finetune.cli.output import parse_parameters
from prefect_finetune.deployments.catalog import deployments, find_deployment
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.kind import InstructParameters
from prefect_finetune.kinds.classify.kind import GlueParameters
from prefect_finetune.spec.forms import EvaluateParameters
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.spec.run_names import descriptive_name, short_name

MODEL = ModelSource(origin="hub", name="bert", version="c0ffee")


def typed(*pairs, form=GlueParameters):
    return form.parse(parse_parameters(pairs))


def test_the_defaults_of_glue():
    p = typed()
    assert p.model == "bert-base-cased"
    assert p.task == "mrpc"
    assert p.data == "nyu-mll/glue"
    assert p.lr == 2e-5
    assert p.epochs == 3
    assert p.batch_size == 16
    assert p.seed == 42


def test_json_parsing_does_not_change_a_text():
    assert typed("revision=1234567").revision == "1234567"
    assert typed('revision="1.10"').revision == "1.10"


@pytest.mark.parametrize("spelling", ["a,b", "a b", "a, b", '["a", "b"]'])
def test_lists(spelling):
    assert typed("model=m", f"model_labels={spelling}", form=EvaluateParameters).model_labels == ["a", "b"]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["gpu=2"], '"gpu" is not a parameter of this deployment. Did you mean "gpus"?'),
        (["gpus=-1"], "gpus: -1 is not valid: it should be greater than or equal to 0."),
        (["gpus=true"], "gpus: true is not valid here."),
        (["gpus=1.5"], "gpus: 1.5 is not valid"),
        (["task=mrcp"], "task: \"mrcp\" is not valid: it should be 'cola', 'mnli', 'mrpc'"),
        (["revision=1.10"], "revision: 1.1 is not valid: it was read as a number"),
        (["lr=NaN"], "lr: NaN is not valid"),
        (["model="], 'model: "" is not valid: it is empty'),
        (["gpus=2", "processes=2"], "processes: each GPU gets one process"),
        (["max_duration=90"], "max_duration: 90 is not valid: give a length of time with its unit"),
        (["max_duration=soon"], 'max_duration: "soon" is not valid'),
        (["gpus=0", "gpu_type=A100"], "gpu_type: this run uses no GPU"),
        (["quantize=nf4"], "quantize: it applies to LoRA, and lora_rank is 0."),
        (["strategy=ddp", "offload=optimizer"], "offload: ddp does not offload."),
        (["tag=a/b"], 'tag: "a/b" is not valid: a tag is up to 100 letters'),
        (["gpus"], '"gpus" is not a parameter. Write it as NAME=VALUE.'),
    ],
)
def test_a_mistake_gets_one_line(pairs, message):
    with pytest.raises(InputError) as refusal:
        typed(*pairs)
    assert str(refusal.value).startswith(message)
    assert "\n" not in str(refusal.value)


def test_every_form_is_flat_and_described():
    for deployment in deployments():
        fields = deployment.flow.parameters.properties
        assert fields.keys() == deployment.flow.form.model_fields.keys()
        assert [name for name, field in fields.items() if not field.get("description")] == []
    assert "lr" not in find_deployment("download/dataset").flow.parameters.properties


def test_a_deployment_goes_by_either_name():
    assert find_deployment("glue") == find_deployment("finetune/glue")
    with pytest.raises(InputError, match="Choose from: finetune/glue, finetune/demo, finetune/text"):
        find_deployment("finetune")


def test_every_part_of_a_recipe_is_in_the_key():
    changed = {"precision": "fp32", "dropout": 0.5, "max_steps": 5, "warmup_steps": 0}
    changed |= {"lora_alpha": 3, "lora_dropout": 0.1, "lora_targets": "a", "quantize": "nf4", "enable_thinking": False}
    changed |= {"beta": 0.2, "scheduler": "cosine", "optimizer": "adafactor", "keep": None, "keep_metric": "f1"}
    changed |= {"patience": 1, "eval_steps": 1, "label_smoothing": 0.1, "class_weights": "sqrt", "calibrate": False}
    changed |= dict.fromkeys(["prefix", "source_lang", "target_lang", "query_prompt", "document_prompt"], "a")
    changed |= {"head": "probe", "samples": 4, "temperature": 0.5, "max_new_tokens": 9}
    changed |= {"target_accuracy": 0.8, "cross_validate": True}
    first = Recipe(lora_rank=4, keep="best", target_accuracy=0.9)
    others = [Recipe(**dict(first) | {name: changed[name] if name in changed else value * 2}) for name, value in first]
    recipes = [Recipe(), first, *others]
    assert len({keys.finetune_key("d", MODEL, recipe).digest for recipe in recipes}) == len(recipes)


def test_one_adapter_spelled_in_two_ways_has_one_key():
    spelled_out = Recipe(lora_rank=4, lora_alpha=8, lora_dropout=0, lora_targets="b a")
    assert keys.finetune_key("d", MODEL, spelled_out) == keys.finetune_key(
        "d", MODEL, Recipe(lora_rank=4, lora_targets="a b")
    )


def test_the_learning_rate_of_instruct_suits_its_method():
    pairs = ([], ["lora_rank=0"], ["lr=0.1"])
    assert [typed("data=d", *each, form=InstructParameters).lr for each in pairs] == [2e-4, 2e-5, 0.1]


def test_a_models_name_and_place_are_not_in_the_key():
    moved = MODEL.model_copy(update={"name": "other", "folder": "/elsewhere", "artifact": "bases/1"})
    assert keys.finetune_key("d", moved, Recipe()) == keys.finetune_key("d", MODEL, Recipe())


@pytest.mark.parametrize(
    ("deployment", "values", "name"),
    [
        ("glue", {"task": "rte", "model": "google-bert/bert-base-cased"}, "rte_bert-base-cased_brave-otter"),
        ("text", {"data": "s3://b/my tickets.csv.gz", "model": "@v0.2"}, "my-tickets_v0.2_brave-otter"),
        ("instruct", {"data": "rows/", "model": "Qwen/Qwen2.5-0.5B"}, "rows_Qwen2.5-0.5B_brave-otter"),
        ("dataset", {}, "glue_brave-otter"),
        ("sweep", {"grid": "lr=1,2", "seeds": "1,2"}, "glue_lr-seeds_brave-otter"),
    ],
)
def test_a_made_up_name_tells_what_the_run_is_about(deployment, values, name):
    parameters = find_deployment(deployment).flow.validate_parameters(values)
    assert descriptive_name("brave-otter", parameters) == name
    assert short_name(name) == "brave-otter"
    assert [descriptive_name(given, parameters) for given in (name, "nightly", "week-52")] == [
        name,
        "nightly",
        "week-52",
    ]


@pytest.mark.parametrize("emptied", [[], [None], [""]])
def test_a_list_box_that_was_emptied_is_unset(emptied):
    for deployment in deployments():
        fields = deployment.flow.parameters.properties
        required = {"data": "rows.csv", "model": "bert", "grid": "lr=1,2"}
        given = {name: value for name, value in required.items() if name in fields}
        others = {"teacher": "bert", "output": "out.csv"}
        given |= {name: value for name, value in others.items() if name in deployment.flow.parameters.required}
        lists = [name for name, field in fields.items() if field.get("type") == "array"]
        validate = deployment.flow.validate_parameters
        needed = {}
        if "rewards" in deployment.flow.parameters.required:
            with pytest.raises(InputError, match="rewards: a value is required"):
                validate(given | {"rewards": emptied})
            needed = {"rewards": ["exact_match"]}
        assert validate(given | dict.fromkeys(lists, emptied) | needed) == validate(given | needed)
        assert not any("minItems" in fields[name] for name in lists)
