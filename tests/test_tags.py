"""Tags and the gate, on a folder and on a real S3 server."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from prefect_finetune.cli import browse
from prefect_finetune.cli.output import Output
from prefect_finetune.errors import DamagedArtifact, InputError, StoreError
from prefect_finetune.lineage.comparison import compare
from prefect_finetune.lineage.gate import Gate
from prefect_finetune.lineage.rows import describe_change
from prefect_finetune.spec.outcome import Promotion
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import content_id
from prefect_finetune.store.index import resolve
from prefect_finetune.store.s3 import S3Backend
from prefect_finetune.store.tags import read_tag, set_tag, undo_move
from tests.support.samples import write_rows


def decide(shelf, model, store=None, scoring=lambda: None, **rules):
    def score(holder):
        scoring()
        return shelf.evaluations[holder.id]

    rules = Promotion(promote="live", **rules)
    return Gate(store or shelf.store, model, shelf.evaluations[model.id], rules, score).decide("a-run")


def test_undo_walks_back_and_the_history_keeps_every_move(shelf):
    store, rows = shelf.store, shelf.dataset()
    a, b, c = (shelf.model(name, rows).path for name in "abc")
    for path in (a, b, b, c, None):
        set_tag(store, "live", path)
    assert [undo_move(store, "live") for _ in range(3)] == [(None, c), (c, b), (b, a)]
    assert resolve(store, "@live").path == a
    assert undo_move(store, "live") == (a, None)
    with pytest.raises(InputError, match="no move to undo"):
        undo_move(store, "live")
    assert [move.artifact for move in read_tag(store, "live").history] == [a, b, c, None, c, b, a, None]


def test_a_tag_with_a_plain_history_can_be_undone_unless_its_model_is_gone(shelf):
    a, b = (shelf.model(name, shelf.dataset()).path for name in "ab")
    history = [{"artifact": path, "at": "2026-01-01T00:00:00+00:00"} for path in ("models/0f", a, b)]
    shelf.store.write_record("tags/live.json", {"artifact": b, "history": history})
    assert undo_move(shelf.store, "live") == (b, a)
    with pytest.raises(InputError, match="cannot go back, because models/0f is no longer in the store"):
        undo_move(shelf.store, "live")
    assert read_tag(shelf.store, "live").artifact == a


def test_moves_at_once_lose_no_history(shelf):
    paths = [f"models/{number:020x}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        befores = list(pool.map(lambda path: set_tag(shelf.store, "live", path), paths))
    order = [move.artifact for move in read_tag(shelf.store, "live").history]
    assert sorted(order) == paths
    assert set(zip(befores, paths, strict=True)) == set(pairwise([None, *order]))


def test_a_move_whose_answer_was_lost_counts_once(s3_store, monkeypatch):
    store, write = open_store(s3_store), S3Backend.write_if
    for path in ("models/0a", "models/0b"):
        set_tag(store, "live", path)
    monkeypatch.setattr(store, "load", lambda path: None)
    monkeypatch.setattr(S3Backend, "write_if", lambda *arguments: write(*arguments) and None)
    assert undo_move(store, "live") == ("models/0b", "models/0a")
    assert len(read_tag(store, "live").history) == 3


def test_eight_promotions_at_once_each_beat_the_holder_that_they_replace(shelf):
    rows = shelf.dataset()
    first, *models = (shelf.scored(f"m{right}", rows, right) for right in range(120, 201, 10))
    set_tag(shelf.store, "live", first.path)
    together = threading.Barrier(8)

    def promote(model):
        waits = [together]  # all eight have read the same holder before any moves the tag
        return decide(shelf, model, open_store(shelf.store.uri), lambda: waits and waits.pop().wait(60))

    with ThreadPoolExecutor(8) as pool:
        verdicts = list(pool.map(promote, models))

    tag = read_tag(shelf.store, "live")
    assert tag.artifact == models[-1].path
    assert {move.verdict.candidate for move in tag.history[1:]} == {v.candidate for v in verdicts if v.promoted}
    for replaced, move in pairwise(tag.history):
        assert f"models/{move.verdict.holder}" == replaced.artifact
        assert move.verdict.difference > 0
    assert sum(verdict.holder == first.id for verdict in verdicts) == 1


def test_the_gate_from_the_first_model_on(shelf):
    rows = shelf.dataset()
    lucky, fair, close, good = (shelf.scored(f"m{right}", rows, right) for right in (104, 150, 153, 170))

    refused = decide(shelf, lucky)
    assert refused.outcome == "rejected"
    assert refused.holder is None
    assert refused.rival_score == 0.5
    assert "200 rows cannot tell it from always giving the most common label" in refused.reason
    assert decide(shelf, fair).promoted
    assert decide(shelf, fair).outcome == "unchanged"
    assert not decide(shelf, close).promoted
    assert decide(shelf, lucky).reason.startswith("it is worse than the current model")
    assert "not surely by the margin of 0.09" in decide(shelf, good, promote_margin=0.09).reason
    won = decide(shelf, good, promote_margin=0.05)
    assert won.promoted is True
    assert won.holder == fair.id
    assert won.rows_better == 20
    assert won.rows_worse == 0
    assert won.warnings == []
    assert won.interval[0] < won.difference == pytest.approx(0.1)
    row = won.changed_rows[0]
    assert row.idx == 150
    assert row.label == "no"
    assert row.before == "yes"
    assert row.after == "no"

    undo_move(shelf.store, "live")
    assert "its move was undone" in decide(shelf, good).reason
    assert read_tag(shelf.store, "live").artifact == fair.path


def test_the_gate_leaves_out_rows_that_either_model_or_a_parent_was_trained_on(shelf):
    rows, parent = shelf.dataset(train=range(195, 300)), shelf.model("parent", shelf.dataset(train=range(40)))
    holder = shelf.score(shelf.model("holder", shelf.dataset(train=range(30, 100)), base_model=parent.id), rows, 120)
    set_tag(shelf.store, "live", holder.path)

    verdict = decide(shelf, shelf.scored("new", rows, 180))

    assert verdict.rows == 95
    assert verdict.rows_left_out == 105
    assert verdict.promoted is True
    assert (verdict.candidate_score, verdict.rival_score) == pytest.approx((80 / 95, 20 / 95))
    assert verdict.warnings == [
        "The current model was trained on 100 of the 200 rows of validation, which are left out.",
        "The candidate was trained on 5 of the 200 rows of validation, which are left out.",
    ]


def test_beating_a_bad_holder_is_not_enough(shelf):
    rows = shelf.dataset()
    set_tag(shelf.store, "live", shelf.scored("holder", rows, 20).path)
    verdict = decide(shelf, shelf.scored("new", rows, 104))
    assert verdict.outcome == "rejected"
    assert "cannot tell it from always giving" in verdict.reason


def test_the_gate_makes_no_decision_on_too_few_rows_or_unknown_ones(shelf):
    rows, seen = shelf.dataset(), shelf.dataset(train=range(180))
    holder, new = shelf.score(shelf.model("holder", seen), rows, 20), shelf.scored("new", rows, 200)
    set_tag(shelf.store, "live", holder.path)
    few = decide(shelf, new)
    assert few.outcome == "undecided"
    assert "only 20 of 200 rows" in few.reason
    assert "split_by=order" in few.reason
    shelf.store.backend.delete(seen.path)
    assert "the current model's training data is gone" in decide(shelf, new).reason
    assert read_tag(shelf.store, "live").artifact == holder.path


def test_ls_show_and_compare_give_the_gates_verdict(shelf):
    rows = shelf.dataset()
    holder, new = (
        shelf.score(shelf.model("holder", shelf.dataset(train=range(9))), rows, 170),
        shelf.scored("new", rows, 150),
    )
    set_tag(shelf.store, "live", holder.path)
    reason = [decide(shelf, new) for _ in range(2)][-1].reason

    def printed(command, *arguments):
        command(*arguments, Output(stream := io.StringIO(), as_json=False))
        return " ".join(stream.getvalue().split())

    assert "live: rejected" in printed(browse.list_artifacts, ["model"], 9, 1)
    assert printed(browse.show, new.id).count(reason) == printed(browse.compare, "live", new.id).count(reason) == 1
    assert compare(shelf.store, holder.id, new.id).warnings[0].startswith("A was trained on 9 of the 200 rows")


def test_targets_whose_hashes_are_equal_are_different_rows(bench):
    ids = []
    for target in (-1.0, -2.0):
        write_rows(file := bench.scratch() / "a.jsonl", [{"text": "a", "score": target}, {"text": "b", "score": 0.5}])
        ids.append(bench.dataset(file, None).id)
    assert describe_change(bench.store, *ids).endswith("1 new or edited, 1 removed or replaced")


def test_no_name_or_record_leads_outside(shelf, tmp_path):
    store, model = shelf.store, shelf.model("m", shelf.dataset())
    for name in ("../x", "a/b", ".."):
        with pytest.raises(InputError, match="not a valid name"):
            set_tag(store, name, model.path)
        with pytest.raises(InputError, match="is not an id"):
            resolve(store, name)
    store.write_record("tags/odd.json", {"artifact": "../x"})
    assert read_tag(store, "odd").artifact is None
    with pytest.raises(StoreError, match="leads outside the store"):
        store.load("../x")

    manifest = store.read_record(f"{model.path}/manifest.json")
    for name in ("../x", str(tmp_path / "x")):
        files = {name: model.manifest.files["model.safetensors"]}
        planted = manifest | {"files": {name: files[name].model_dump()}, "id": content_id("model", files)}
        store.write_record(f"{model.path}/manifest.json", planted)
        with pytest.raises(DamagedArtifact, match="no valid manifest"):
            resolve(store, model.id)
    assert not (tmp_path / "x").exists()
