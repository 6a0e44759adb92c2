"""What gc removes, and what it must not."""

import errno
import os
import threading
import time

import pytest

from prefect_finetune.errors import DamagedArtifact
from prefect_finetune.lineage import garbage
from prefect_finetune.lineage.damage import verify
from prefect_finetune.lineage.garbage import Ages, collect, find_garbage
from prefect_finetune.spec.jobs import Key
from prefect_finetune.store import open_store
from prefect_finetune.store.index import look_up, point, resolve
from prefect_finetune.store.live_runs import mark_live
from prefect_finetune.store.s3 import S3Backend
from prefect_finetune.store.tags import set_tag, undo_move
from tests.support.processes import wait_for
from tests.support.shelf import Shelf

EVERYTHING = Ages(abandoned=0, unused=0)
DONE, UNFINISHED = (Key(stage="fine-tune", digest=digit * 32, inputs={}) for digit in "01")


def tick():
    time.sleep(1.1)  # S3 gives times in whole seconds


def checkpoint(shelf, key):
    return shelf.publish("checkpoint", {"weights": "w"}, {"step": 1}, f"checkpoints/{key.digest}/000000001-a")


def reasons(garbage):
    return {each.path.partition("#")[0]: each.reason for each in garbage}


def test_by_default_only_finished_checkpoints_and_abandoned_uploads_go(shelf):
    store, backend = shelf.store, shelf.store.backend
    model, resumable, _ = shelf.model("m", shelf.dataset()), checkpoint(shelf, UNFINISHED), checkpoint(shelf, DONE)
    point(store, DONE, model)
    backend.write(f"models/{'a' * 20}/half", b"12345")
    backend.write("models/my-own/file", b"not the store's")
    if isinstance(backend, S3Backend):
        cut = f"bases/{'b' * 20}/big"
        upload = backend._client.create_multipart_upload(**backend._object(cut))["UploadId"]
        backend._client.upload_part(**backend._object(cut), UploadId=upload, PartNumber=1, Body=b"123")
    else:
        backend.write(cut := f"{model.path}/.big.{'c' * 32}.partial", b"123")
    finished = {f"checkpoints/{DONE.digest}": "checkpoints of finished work"}
    assert reasons(find_garbage(store, Ages(abandoned=3600))) == finished

    expected = finished | {f"models/{'a' * 20}": "abandoned upload", cut: "abandoned upload"}
    assert reasons(find_garbage(store, Ages(abandoned=0))) == expected
    assert reasons(collect(store, Ages(abandoned=0))) == expected
    assert find_garbage(store, Ages(abandoned=0)) == []
    assert [store.load(each.path).id for each in (model, resumable)] == [model.id, resumable.id]
    assert backend.read("models/my-own/file")


def test_prefects_old_results_go_and_a_live_runs_stay(shelf, monkeypatch):
    backend, old, live = shelf.store.backend, "0" * 32, "1" * 32
    for name in (old, "the users own"):
        backend.write(f"results/{name}", b"{}")
    assert collect(shelf.store, Ages(abandoned=0)) == []
    tick()

    monkeypatch.setattr(garbage, "_RESULT_SECONDS", 0)
    with mark_live(shelf.store):
        backend.write(f"results/{live}", b"{}")
        assert reasons(collect(shelf.store, Ages(abandoned=0))) == {"results": "old results of Prefect runs"}

    assert backend.sizes("results").keys() == {live, "the users own"}


def test_the_checkpoints_of_an_interrupted_refresh_stay(shelf):
    point(shelf.store, DONE, shelf.model("m", shelf.dataset()))
    tick()
    checkpoint(shelf, DONE)
    assert collect(shelf.store, Ages(abandoned=0)) == []


def test_all_that_a_tag_needs_stays(shelf):
    store, rows, other = shelf.store, shelf.dataset(), shelf.dataset(train=range(7))
    base, parent = shelf.publish("base", {"w": "base"}, {}), shelf.model("parent", shelf.dataset(train=range(9)))
    earlier = shelf.scored("earlier", rows, 120)
    source = {"kind": "hub", "name": "some/base", "version": "0", "artifact": base.path}
    adapter = shelf.scored("adapter", rows, 150, base=source, base_model=parent.id)
    loser, released = shelf.scored("loser", other, 100), shelf.model("released", rows)
    for name, path in [("live", earlier.path), ("live", adapter.path), ("old", released.path), ("old", None)]:
        set_tag(store, name, path)
    point(store, DONE, loser)

    assert collect(store, Ages(abandoned=0, unused=3600)) == []
    removed = reasons(collect(store, EVERYTHING))

    assert removed.keys() == {loser.path, other.path, released.path, shelf.evaluations[loser.id].path}
    assert store.backend.listing(f"notes/{loser.path}") == {}
    assert look_up(store, [DONE]).reason.endswith("is no longer in the store")


@pytest.mark.parametrize(
    ("record", "spoil"),
    [
        ("tags/live.json", lambda content: b""),
        ("tags/live.json", lambda content: content[:40]),
        ("tags/live.json", lambda content: content.replace(b"models/", b"modelz/", 1)),
        ("tags/live.json", lambda content: content.replace(b'"at"', b'"xt"')),
        ("{model}/manifest.json", lambda content: b""),
        ("{model}/manifest.json", None),
        ("notes/{model}/lineage.json", lambda content: bytes(len(content))),
        (f"keys/fine-tune/{DONE.digest}.json", lambda content: b"[]"),
    ],
)
def test_a_record_that_cannot_be_read_stops_gc(shelf, record, spoil):
    store, backend = shelf.store, shelf.store.backend
    model = shelf.scored("m", shelf.dataset(), 150)
    set_tag(store, "live", model.path)
    point(store, DONE, model)
    path = record.format(model=model.path)
    backend.write(path, spoil(backend.read(path))) if spoil else backend.delete(path)
    before = {folder: backend.sizes(folder) for folder in ("models", "datasets", "evaluations")}

    for run in (find_garbage, collect):
        with pytest.raises(DamagedArtifact, match=f"gc stops.*{path.removesuffix('/manifest.json')}"):
            run(store, EVERYTHING)
    assert {folder: backend.sizes(folder) for folder in before} == before
    assert len(verify(store)[1]) == 1


def test_a_damaged_tag_is_an_error_until_it_is_set_again(shelf):
    store, model = shelf.store, shelf.model("m", shelf.dataset())
    store.backend.write("tags/live.json", b'{"artif')
    for use in (resolve, undo_move):
        with pytest.raises(DamagedArtifact, match=r"cannot be read\. Set it again with `tag REF live`"):
            use(store, "live")
    set_tag(store, "live", model.path)
    assert resolve(store, "live").id == model.id
    assert collect(store, EVERYTHING) == []
    assert store.backend.read("tags/live.json.damaged") == b'{"artif'


def test_verify_finds_changed_cut_and_lost_files(shelf):
    store, rows = shelf.store, shelf.dataset()
    sound, changed, cut, lost = (shelf.model(name, rows) for name in ("aaaa", "bbbb", "cccc", "dddd"))
    resumable = checkpoint(shelf, UNFINISHED)
    assert len(verify(store)[0]) == 6
    assert verify(store)[1] == []
    store.backend.write(f"{changed.path}/model.safetensors", b"bbxb")
    store.backend.write(f"{cut.path}/model.safetensors", b"cc")
    store.backend.delete(f"{lost.path}/model.safetensors")
    set_tag(store, "gone", "models/0f")

    whole, problems = verify(store)

    assert {each.path for each in whole} == {rows.path, sound.path, resumable.path}
    assert {problem.partition(". Repeat")[0] for problem in problems} == {
        f"{changed.path}/model.safetensors does not match its checksum",
        f"{cut.path} has 2 of the 4 bytes of model.safetensors",
        f"{lost.path} has lost model.safetensors",
        "models/0f is no longer in the store",
    }
    with pytest.raises(DamagedArtifact, match="failed a checksum"):  # so the next run makes it again
        store.load(changed.path)


def test_gc_works_on_a_full_disk(tmp_path, monkeypatch):
    shelf = Shelf(store := open_store(str(tmp_path)))
    kept, small, large = (shelf.model(name, shelf.dataset()) for name in ("kept", "small", "large" * 1000))
    set_tag(store, "live", kept.path)

    def fsync(_):
        if (tmp_path / large.path).exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert [each.path for each in collect(store, EVERYTHING)] == [large.path, small.path]


def test_what_a_live_run_has_used_stays(shelf):
    rows, idle = shelf.dataset(), shelf.dataset(train=range(7))
    model = shelf.model("m", rows)
    tick()
    with mark_live(run := open_store(shelf.store.uri)):
        run.load(model.path)
        run.backend.write(f"models/{'a' * 20}/being-uploaded", b"1")
        assert reasons(collect(shelf.store, EVERYTHING)).keys() == {idle.path}
    assert reasons(collect(shelf.store, EVERYTHING)).keys() == {model.path, rows.path, f"models/{'a' * 20}"}


@pytest.mark.parametrize("looks", [1, 2])
def test_a_run_that_starts_during_gc_keeps_its_artifact_or_never_sees_it(shelf, monkeypatch, looks):
    rows, seen, ended, surveys = shelf.dataset(), [], threading.Event(), []

    def run():
        with mark_live(store := open_store(shelf.store.uri)):
            try:
                seen.append(store.load(rows.path).id)
            except DamagedArtifact:
                seen.append(None)
            ended.wait(60)

    def then_a_run_starts(*arguments):
        surveys.append(find_garbage(*arguments))
        if len(surveys) == looks:
            thread.start()
            if looks == 1:
                wait_for(lambda: seen, "the run's start")
            else:  # it must wait for gc, so give it time to fail to
                time.sleep(1)
        return surveys[-1]

    thread = threading.Thread(target=run)
    monkeypatch.setattr(garbage, "find_garbage", then_a_run_starts)
    removed = collect(shelf.store, EVERYTHING)
    ended.set()
    thread.join()
    assert (seen, len(removed)) == (([rows.id], 0) if looks == 1 else ([None], 1))


def test_gc_beside_a_run_that_trains_harms_nothing(glue, store):
    glue(lr=1e-3)
    ended, rounds = threading.Event(), []

    def keep_collecting():
        while not ended.wait(0.02):
            opened = open_store(str(store))
            if opened.backend.listing("live"):
                rounds.append(collect(opened, EVERYTHING))

    (thread := threading.Thread(target=keep_collecting)).start()
    try:
        result = glue(max_steps=30, checkpoint_steps=2, tag="kept")
    finally:
        ended.set()
        thread.join()
    assert len(rounds) > 3
    assert any(each.path.startswith("models/") for removed in rounds for each in removed)
    again = glue(max_steps=30)
    assert again["model"]["cached"] is True
    assert again["metrics"] == result["metrics"]
