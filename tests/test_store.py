"""One contract, for a folder and for S3."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefect_finetune.errors import DamagedArtifact, DiskFull, InputError, StoreError
from prefect_finetune.spec.jobs import Key
from prefect_finetune.store import open_store
from prefect_finetune.store.access import AwsAccess
from prefect_finetune.store.artifacts import FileEntry, content_id, files_in
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.store.index import look_up, name_run, point, resolve
from prefect_finetune.store.lease import Lease
from tests.support.environment import NOWHERE
from tests.support.processes import wait_for

KEY = Key(stage="fine-tune", digest="abc", inputs={"lr": 1})


@pytest.fixture(params=["folder", "s3"])
def opened(request, tmp_path):
    return open_store(request.getfixturevalue("s3_store") if request.param == "s3" else str(tmp_path / "a store"))


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/weights").write_bytes(b"0123456789")
    (tmp_path / "in/deep/näme 1.json").write_bytes(b"{}")
    return tmp_path / "in"


@pytest.fixture
def model(opened, files):
    artifact = opened.publish("model", files_in(files), {"note": 1})
    point(opened, KEY, artifact)
    return artifact


def contents(folder):
    return {name: file.read_bytes() for name, file in files_in(folder).items()}


def save(checkpoints, step, folder):
    moved = shutil.copytree(folder, folder.with_name(f"step-{step}"))
    checkpoints.commit(step, checkpoints.upload(step, moved))


def test_files_that_are_moved_in_come_out(opened, files, tmp_path):
    expected = contents(files)
    save(checkpoints := Checkpoints(opened, KEY), 1, files)
    checkpoints.fetch_newest(tmp_path / "out", pytest.fail)
    assert contents(tmp_path / "out") == expected


@pytest.mark.parametrize("shared", [False, True])
def test_whoever_could_read_a_copy_can_read_a_moved_file(tmp_path, shared):
    backend, source = open_store(str(root := tmp_path / "store")).backend, tmp_path / "weights"
    root.mkdir(exist_ok=True)
    if shared:
        if not (groups := {*os.getgroups(), *[4321] * (os.getuid() == 0)} - {os.getgid()}):
            pytest.skip("this user has one group")
        os.chown(root, -1, groups.pop())
        root.chmod(0o2775)
    source.touch(0o600)
    backend.upload(source, "copied")
    backend.move_in(source, "moved")
    copied, moved = ((root / name).stat() for name in ("copied", "moved"))
    assert moved.st_mode == copied.st_mode
    assert moved.st_gid == copied.st_gid
    assert source.exists() == (shared or bool(os.listxattr(root / "copied")))


def test_what_goes_in_comes_out(opened, model, files, tmp_path):
    found = look_up(opened, [KEY]).artifact
    assert found == model
    assert contents(opened.fetch(found, tmp_path / "out")) == contents(files)


def test_an_id_follows_the_content_alone(opened, model, files):
    assert opened.publish("model", files_in(files), {"note": 2}) == model
    (files / "weights").write_bytes(b"0123456780")
    assert opened.publish("model", files_in(files), {"note": 1}).id != model.id


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("weights", None, "has lost weights"),
        ("weights", b"012", "has 3 of the 10 bytes"),
        ("manifest.json", None, "no valid manifest"),
        ("manifest.json", b'{"format": 1, "ki', "no valid manifest"),
    ],
)
def test_damage_is_a_miss_and_publishing_repairs_it(opened, model, files, name, content, reason):
    path = f"{model.path}/{name}"
    opened.backend.delete(path) if content is None else opened.backend.write(path, content)
    assert reason in look_up(opened, [KEY]).reason
    opened.publish("model", files_in(files), {})
    assert look_up(opened, [KEY]).artifact.id == model.id


def test_a_wrong_checksum_is_caught_on_reading_and_then_is_a_miss(opened, model, files, tmp_path):
    opened.backend.write(f"{model.path}/weights", b"9876543210")
    with pytest.raises(DamagedArtifact, match="weights does not match its checksum"):
        opened.fetch(model, tmp_path / "out")
    assert not (tmp_path / "out/weights").exists()
    assert "failed a checksum" in look_up(opened, [KEY]).reason
    opened.publish("model", files_in(files), {})
    assert contents(opened.fetch(look_up(opened, [KEY]).artifact, tmp_path / "out")) == contents(files)


def test_a_manifest_cannot_name_a_file_outside_its_artifact(opened, model):
    entries = {"../../x": FileEntry(size=1, sha256="0")}
    manifest = model.manifest.model_dump(mode="json") | {"id": content_id("model", entries)}
    opened.write_record(f"{model.path}/manifest.json", manifest | {"files": {"../../x": {"size": 1, "sha256": "0"}}})
    with pytest.raises(DamagedArtifact, match="no valid manifest"):
        opened.load(model.path)


def test_a_newer_format_is_not_mistaken_for_damage(opened, model):
    opened.backend.write(f"{model.path}/manifest.json", json.dumps({"format": 2}).encode())
    with pytest.raises(StoreError, match="Upgrade prefect-finetune"):
        look_up(opened, [KEY])


def test_a_miss_names_what_changed(opened, model):
    other = Key(stage="fine-tune", digest="def", inputs={"lr": 2})
    assert look_up(opened, [other]).reason == "it differs from the nearest result in lr (1 -> 2)"


def test_references(opened, model):
    name_run(opened, "brave/otter", model.path)
    for reference in (model.id, f"@{model.id[:4]}", "brave/otter"):
        assert resolve(opened, reference) == model
    for reference, kind, message in [("../x", None, "is not an id"), (model.id, "dataset", "not a dataset")]:
        with pytest.raises(InputError, match=message):
            resolve(opened, reference, kind)


def test_two_checkpoints_are_kept(opened, files, tmp_path):
    checkpoints = Checkpoints(opened, KEY)
    for step in (9, 10, 11):
        save(checkpoints, step, files)
    assert {name[:9] for name in opened.backend.sizes("checkpoints/abc")} == {"000000010", "000000011"}
    assert Checkpoints(opened, KEY).fetch_newest(tmp_path / "out", pytest.fail).startswith("000000011-")


def test_a_lock_has_one_holder(opened):
    inside, most = [], []

    def hold(_):
        with open_store(opened.uri).backend.lock("key", lambda: None):
            inside.append(1)
            time.sleep(0.2)
            most.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hold, range(4)))
    assert most == [1, 1, 1, 1]


def test_a_dead_holders_lease_is_taken_over_and_a_live_ones_is_not(s3_store):
    backend = open_store(s3_store).backend
    Lease(backend, "lock", term=2)._acquire(pytest.fail)
    waited, acquired = [], threading.Event()

    def contend():
        with Lease(backend, "lock", term=2).hold(lambda: None):
            acquired.set()

    with Lease(backend, "lock", term=2).hold(lambda: waited.append(1)):
        threading.Thread(target=contend, daemon=True).start()
        assert not acquired.wait(4)
    wait_for(acquired.is_set, "the released lease")
    assert waited == [1]


def test_a_holder_learns_that_its_lease_is_lost(s3_store):
    backend = open_store(s3_store).backend
    with Lease(backend, "lock", term=0.6).hold(pytest.fail) as lost:
        backend.write("lock", b'{"holder": "another"}')
        wait_for(lost.is_set, "the news")
    assert backend.read("lock") == b'{"holder": "another"}'


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_full_disk_is_named_and_nothing_is_half_published(tmp_path, files, monkeypatch):
    opened, copy = open_store(str(tmp_path / "store")), shutil.copyfile
    copies = iter([copy, lambda source, _: copy(source, "/dev/full")])
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: next(copies)(*paths))
    with pytest.raises(DiskFull, match="No space left on the disk that holds the store"):
        opened.publish("model", files_in(files), {})
    assert files_in(tmp_path / "store") == {}


def test_s3_failures_name_their_cause(s3_url):
    for uri, access, message in [
        ("s3://tests/x", AwsAccess(client={"endpoint_url": NOWHERE}), "Could not connect"),
        ("s3://absent/x", AwsAccess(client={"endpoint_url": s3_url}), "Create the bucket"),
        (
            "s3://tests/x",
            AwsAccess(
                session={"aws_access_key_id": "testkey", "aws_secret_access_key": "wrong"},
                client={"endpoint_url": s3_url},
            ),
            "Check the secret key",
        ),
    ]:
        with pytest.raises(StoreError, match=f"Cannot use the store at {uri}.*{message}"):
            look_up(open_store(uri, access.model_copy(update={"config": {"retries": {"max_attempts": 0}}})), [KEY])


def test_cleared_checkpoints_leave_no_trace(opened, files, tmp_path):
    checkpoints = Checkpoints(opened, KEY)
    save(checkpoints, 5, files)
    checkpoints.upload(6, files)  # one rank's part, which nothing committed
    assert checkpoints.newest_step() == 5
    checkpoints.clear()
    assert checkpoints.newest_step() == 0
    assert checkpoints.fetch_newest(tmp_path / "out", pytest.fail) is None


def test_a_miss_is_explained_against_the_nearest_result_and_not_the_latest(opened, model):
    def key(digest, **inputs):
        return Key(stage="fine-tune", digest=digest, inputs=inputs)

    point(opened, key("chat", dataset="chats", model="llama", lr=1, lora_rank=16), model)
    point(opened, key("classifier", dataset="tickets", model="bert", lr=2), model)

    def reason(**inputs):
        return look_up(opened, [key("new", **inputs)]).reason

    assert reason(dataset="chats", model="llama", lr=2, lora_rank=16).endswith("nearest result in lr (1 -> 2)")
    assert reason(dataset="pairs", model="qwen", lr=2) == "no recent result of this step has this dataset or this model"
