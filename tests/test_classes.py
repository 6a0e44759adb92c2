"""A tag's life: classes that change under a schedule, a person's yes, and an event for every move."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from prefect.client.schemas.filters import FlowRunFilter
from prefect.flow_runs import resume_flow_run

from prefect_finetune import api as steps
from prefect_finetune.cli.browse import _standing
from prefect_finetune.coordinator.approval import confirmation_prompt
from prefect_finetune.errors import InputError
from prefect_finetune.flows import finetune
from prefect_finetune.lineage.listing import list_page
from prefect_finetune.report.events import announce_tag
from prefect_finetune.spec.outcome import Promotion
from prefect_finetune.store.tags import read_tag, set_tag
from tests.support.intents import CLASSES, RECIPE, intents, sheet
from tests.support.kinds import tagged_tokens
from tests.support.processes import wait_for
from tests.support.samples import write_rows
from tests.support.servers import events
from tests.support.shelf import Shelf

TWO = {"red": "stop", "green": "go"}


@pytest.fixture
def week(here, tiny_model, tmp_path):
    def week(classes, seed, **values):
        data = sheet(tmp_path / f"{seed}.csv", intents(300, seed, classes))
        return finetune.text(data=data, model=str(tiny_model), validation_fraction=0.3, **RECIPE | values)

    return week


def test_a_class_is_added_renamed_and_retired(week):
    assert week(TWO, 0, promote="router")["promotion"]["promoted"]

    result = week(CLASSES, 1, promote="router")
    added = result["promotion"]
    assert added["promoted"]
    assert added["added_labels"] == ["wait"]
    assert added["dropped_labels"] == []
    rows = {name: figures["rows"] for name, figures in result["per_class"]["validation"].items()}
    assert added["rival_score"] == pytest.approx(1 - rows["wait"] / sum(rows.values()), abs=0.05)

    halt = CLASSES | {"red": "halt"}
    renamed = week(halt, 2, promote="router", renamed_labels="Stop=halt")["promotion"]
    assert renamed["outcome"] == "rejected", "a new name is no gain"
    assert renamed["rival_score"] > 0.95
    assert renamed["renamed_labels"] == {"stop": "halt"}
    assert renamed["added_labels"] == renamed["dropped_labels"] == []
    assert "old classes" in renamed["warnings"][-1]

    merged = week(CLASSES | {"blue": "stop"}, 3, promote="router")["promotion"]
    assert merged["promoted"]
    assert merged["dropped_labels"] == ["wait"]
    assert merged["metric"] == "macro_f1" or merged["rival_score"] < 0.8
    assert {row["before"] for row in merged["changed_rows"] if row["better"]} == {"(a dropped class)"}
    again = week(CLASSES | {"blue": "stop"}, 3, promote="router", renamed_labels="wait=stop")
    assert again["promotion"]["outcome"] == "unchanged", "a rename that is done may stay in a schedule"


def test_a_mistake_about_classes_fails_before_training(week, here):
    week(TWO, 0, tag="router", max_steps=1)
    for classes, values, problem in [
        (CLASSES, {"renamed_labels": "stop=hlt"}, 'the data has no class "hlt"'),
        (CLASSES, {"renamed_labels": "stp=wait"}, 'has no class "stp". Did you mean "stop"'),
        (CLASSES, {"renamed_labels": "stop"}, "give pairs of names"),
        ({"red": "spam", "green": "ham"}, {}, 'it knows only "go", "stop"'),
    ]:
        with pytest.raises(InputError, match=problem):
            week(classes, 1, promote="router", **values)
    assert len(here.store.backend.folders("models", "")) == 1


def test_a_taggers_type_is_renamed(here, tiny_model, tmp_path):
    def run(name, **values):
        rows = [row | {"ner_tags": [tag.replace("red", name) for tag in row["ner_tags"]]} for row in tagged_tokens(200)]
        write_rows(tmp_path / "rows.jsonl", rows)
        return finetune.tokens(data=str(tmp_path / "rows.jsonl"), model=str(tiny_model), **RECIPE | longer | values)

    longer = {"max_steps": 150}
    first = run("red", tag="tagger")
    second = run("crimson", promote="tagger", renamed_labels={"red": "crimson"})
    assert first["metrics"]["validation"]["f1"] > 0.8
    assert second["promotion"]["rival_score"] == pytest.approx(first["metrics"]["validation"]["f1"])


@pytest.mark.parametrize("given", ["a b=c,d=e", " a b = c , d=e,", ["a b=c", "d=e"], '{"a b": "c", "d": "e"}'])
def test_renames_as_people_write_them(given):
    assert Promotion.parse({"promote": "t", "renamed_labels": given}).renamed_labels == {"a b": "c", "d": "e"}


def test_a_promotion_waits_for_a_person(week, api, here):
    def answering(promote):
        paused = FlowRunFilter(state={"type": {"any_": ["PAUSED"]}})
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(copy_context().run, week, TWO, 0, promote="asked", confirm_promotion=True)
            (run,) = wait_for(lambda: api.read_flow_runs(flow_run_filter=paused) or running.done(), "the pause")
            assert read_tag(here.store, "asked").artifact is None
            wait_for(lambda: api.filter_flow_run_input(run.id, "paused", 1, set()), "its form")
            resume_flow_run(run.id, {"promote": promote})
            return running.result()["promotion"]

    declined = answering(False)
    assert declined["outcome"] == "rejected"
    assert declined["reason"].startswith("a person declined")
    assert answering(True)["promoted"]
    assert wait_for(lambda: events(api, "prefect-finetune.model.proposed", "asked"), "the event")


def test_a_yes_does_not_cover_a_holder_that_came_later(week, here):
    late = week(TWO, 5, max_steps=1)["model"]["id"]

    def move_and_approve(_):
        set_tag(here.store, "moved", f"models/{late}")
        return True

    context = copy_context()
    context.run(confirmation_prompt.set, move_and_approve)
    verdict = context.run(week, TWO, 0, promote="moved", confirm_promotion=True)["promotion"]
    assert verdict["outcome"] == "undecided"
    assert read_tag(here.store, "moved").artifact == f"models/{late}"


def test_every_move_of_a_tag_has_one_event_and_ls_shows_what_was_withdrawn(here, api):
    shelf = Shelf(here.store)
    old, new = (shelf.model(name, shelf.dataset()) for name in "ab")
    steps.tag(old.id, "live.2")
    set_tag(here.store, "live.2", new.path)  # as where no server is at hand
    steps.undo_tag("live.2")
    standing = {each.id: _standing(each) for each in list_page(here.store, ["model"], 9, 1).artifacts}
    steps.delete_tag("live.2")
    announce_tag(here.store, "live.2")

    assert standing == {old.id: "", new.id: "live.2: withdrawn"}
    wait_for(lambda: len(events(api, "prefect-finetune.tag.moved", "live.2")) >= 4, "four events")
    moves = [each["payload"] for each in events(api, "prefect-finetune.tag.moved", "live.2")]
    assert [(each["how"], each["before"], each["artifact"]) for each in moves] == [
        ("set", None, old.path),
        ("set", old.path, new.path),
        ("undone", new.path, old.path),
        ("deleted", old.path, None),
    ]
