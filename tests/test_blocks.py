"""The blocks, as Prefect and its UI see them."""

import asyncio
import json
from importlib import import_module
from importlib.metadata import entry_points

import pytest
from prefect.client.schemas.actions import BlockDocumentCreate
from prefect.results import ResultStore
from prefect.serializers import PickleSerializer
from prefect_aws import AwsClientParameters, AwsCredentials, S3Bucket
from pydantic import ValidationError

from prefect_finetune import blocks
from prefect_finetune.blocks import FinetuneStore, HuggingFaceCredentials
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.cli.targets import remove_target
from prefect_finetune.errors import InputError, StoreError
from prefect_finetune.spec.compute import Compute
from prefect_finetune.targets import BLOCKS
from prefect_finetune.targets.saved import choose_target, saved_targets
from prefect_finetune.tasks.base import completed
from tests.support.contract import TargetContract
from tests.support.environment import ROOT
from tests.support.processes import command

SLUGS = {"finetune-store", "huggingface-credentials", *(f"finetune-{k}-target" for k in ("local", "docker", "ecs"))}


def test_the_package_is_a_prefect_collection(api):
    collection = entry_points(group="prefect.collections")["prefect_finetune"].load()
    assert set(collection.BACKENDS.values()) < {getattr(blocks, name) for name in blocks.__all__}
    assert command("prefect", "block", "register", "-m", "prefect_finetune").status == 0
    assert {kind.slug for kind in api.read_block_types()} >= SLUGS


@pytest.mark.parametrize("name", blocks.__all__)
def test_the_ui_has_help_for_every_field(name):
    block = getattr(blocks, name)
    assert block.get_description()
    assert [field for field, info in block.model_fields.items() if not info.description] == []
    assert all("title" in field for field in block.model_json_schema()["properties"].values())


def test_a_targets_form_opens_with_its_own_fields():
    fields = sorted(
        blocks.KubernetesTarget.model_json_schema()["properties"].values(), key=lambda each: each["position"]
    )
    assert [each["title"] for each in (*fields[:2], fields[-1])] == ["image", "namespace", "egress_price"]


def test_a_store_is_one_absolute_place():
    for values in ({"folder": "relative"}, {"folder": "/a", "bucket": S3Bucket(bucket_name="b")}):
        with pytest.raises(ValidationError):
            FinetuneStore(**values)
    with pytest.raises(InputError, match="Give a folder or s3://bucket/prefix"):
        FinetuneStore.at("gs://bucket")


def test_a_buckets_own_credentials_reach_the_engine(api, s3_url, data, tiny_model, monkeypatch):
    from prefect_finetune.flows.finetune import glue

    parameters = AwsClientParameters(endpoint_url=s3_url)
    keys = AwsCredentials(
        aws_access_key_id="testkey", aws_secret_access_key="testsecret", aws_client_parameters=parameters
    )
    FinetuneStore(bucket=S3Bucket(bucket_name="tests", bucket_folder="own", credentials=keys)).save("default", True)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    try:
        result = glue(data=str(data), model=str(tiny_model), max_steps=1, gpus=0)
    finally:
        FinetuneStore.delete("default")
    assert result["model"]["uri"].startswith("s3://tests/own/models/")


def test_results_are_plain_json_in_the_store(api, store):
    block = FinetuneStore.current()
    state = completed({"id": "abc"}, block)
    (file,) = (store / "results").iterdir()
    assert json.loads(json.loads(file.read_text())["result"]) == {"id": "abc"}
    assert ResultStore(result_storage=block).read(state.data.metadata.storage_key).result == {"id": "abc"}


def test_a_pickled_result_is_not_read(api, store):
    results = ResultStore(result_storage=FinetuneStore.current(), serializer=PickleSerializer())
    results.write(obj={"id": "abc"}, key="planted")
    with pytest.raises(StoreError, match="is not plain JSON"):
        asyncio.run(ResultStore(result_storage=FinetuneStore.current()).aread("planted"))


def test_the_saved_hub_token_is_used(api):
    assert hub_token() is None
    HuggingFaceCredentials(token="hf_example").save("default")
    try:
        assert hub_token() == "hf_example"
    finally:
        HuggingFaceCredentials.delete("default")


@pytest.mark.parametrize("backend", BLOCKS)
def test_every_registered_target_is_held_to_the_contract(backend):
    for file in ROOT.glob("tests/test_*.py"):
        if "(TargetContract):" in file.read_text() and file.name != "test_blocks.py":
            import_module(f"tests.{file.stem}")
    assert backend in {each for suite in TargetContract.__subclasses__() for each in suite.backends}


def as_the_form_sends(api, block, name, data):
    """Save a block's data as it is, with none of the class's checks."""
    block.register_type_and_schema()
    block_type = api.read_block_type_by_slug(block.get_block_type_slug())
    schema = api.get_most_recent_block_schema_for_block_type(block_type.id)
    api.create_block_document(
        BlockDocumentCreate(name=name, data=data, block_type_id=block_type.id, block_schema_id=schema.id)
    )


def test_an_optional_block_that_the_form_leaves_empty_is_none():
    assert FinetuneStore.model_validate({"folder": "/a", "bucket": {}}).uri == "/a"
    assert blocks.EcsTarget.model_validate({"cluster": "c", "image": "i", "credentials": {}}).credentials is None


def test_an_invalid_target_fails_its_own_runs_in_a_line_and_no_others(api):
    as_the_form_sends(api, blocks.DockerTarget, "wrong", {"image": "i", "env": {"HF_TOKEN": "hush"}})
    try:
        assert choose_target(Compute(gpus=1)).name == "local"
        with pytest.raises(InputError, match=r"^The block finetune-docker-target/wrong is wrong: env: HF_TOKEN looks"):
            choose_target(Compute(target="wrong"))
    finally:
        (wrong,) = (target for target in saved_targets() if target.name == "wrong")
        remove_target(wrong)
    assert "wrong" not in [target.name for target in saved_targets()]
