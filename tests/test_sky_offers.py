"""Plans and tasks through the real SkyPilot, on small price lists in its own format."""

import json

import pytest

from prefect_finetune.blocks import FinetuneStore, SkyTarget
from prefect_finetune.spec.compute import Compute
from prefect_finetune.targets.sky.task import launch_arguments
from tests.support.clusters import private_network
from tests.support.environment import STORE
from tests.support.processes import cli, params
from tests.support.samples import make_data
from tests.support.servers import prefect_server
from tests.support.sky import CATALOGS, SkyPilot

pytestmark = [pytest.mark.sky, pytest.mark.slow, pytest.mark.xdist_group("sky")]


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    with private_network(), SkyPilot(tmp_path_factory.mktemp("sky"), list(CATALOGS)).up() as sky:
        yield sky


@pytest.fixture(scope="module")
def plan(sky, tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("site")
    with prefect_server(folder / "home") as url:
        settings = {"PREFECT_API_URL": url, STORE: sky.home / "store"}
        fields = {"clouds": "GCP, azure,lambda,runpod,vast", "sky_command": sky.program, "egress_price": 0.09}
        fields["long_lived_keys"] = "true"
        assert cli("target", "add", "sky", "clouds", *params(fields), "--json", **settings).json["kind"] == "sky"
        work = {"data": make_data(folder / "data"), "model": tiny_model, "gpus": 2}
        yield lambda *flags, **values: cli("plan", "glue", *params(work | values), *flags, **settings)


def prices(done):
    return [(offer["cloud"], offer["price"]) for offer in json.loads(done.out)["offers"]]


def test_the_clouds_stand_in_one_table_by_price(plan):
    done = plan(gpu_type="A100")

    rows = [line.split() for line in done.out.splitlines()]
    assert [row[:3] for row in rows if row[:1] and row[0] in CATALOGS] == [
        ["runpod", "NL", "2x_A100-80GB_SECURE"],
        ["gcp", "us-central1", "a2-highgpu-2g"],
        ["lambda", "us-east-1", "gpu_2x_a100"],
        ["azure", "eastus", "Standard_NC48ads_A100_v4"],
        ["gcp", "europe-west4", "a2-highgpu-2g"],
        ["runpod", "NL", "2x_A100-80GB_SECURE"],
        ["azure", "eastus", "Standard_NC48ads_A100_v4"],
        ["gcp", "us-central1", "a2-highgpu-2g"],
        ["gcp", "europe-west4", "a2-highgpu-2g"],
    ]
    assert "leaves the store, at an egress_price of $0.09 a GB" in done.out
    assert "A rented machine cannot reach" in done.err, "the store is a folder"


def test_spot_and_max_price_select(plan):
    assert prices(plan("--json", spot="never", max_price=3.3)) == [("lambda", 2.6), ("runpod", 3.3)]
    assert prices(plan("--json", spot="never"))[0] == ("vast", 0.8), "a cap would not bind there"


def test_several_nodes_and_a_gpu_that_nobody_has(plan):
    assert prices(plan("--json", spot="only", nodes=2)) == [("gcp", 2), ("azure", 2.7), ("gcp", 3.1)]
    assert "Its GPUs are: " in (refused := plan(gpu_type="V100").err)
    assert "V100," not in refused.partition("Its GPUs")[2]


@pytest.mark.parametrize(
    ("cloud", "spot", "nodes", "shown"),
    [
        ("gcp", True, 2, "GCP (us-central1-a) a2-highgpu-2g[Spot]"),
        ("lambda", False, 1, "Lambda (us-east-1) gpu_1x_a100"),
        ("runpod", True, 1, "2x_A100-80GB_SECURE[Spot]"),
        ("vast", False, 1, "2x-RTX_4090-32-65536"),
        ("vast", True, 1, "2x-RTX_4090-32-65536[Spot]"),
    ],
)
def test_skypilots_dry_run_accepts_the_task(sky, tmp_path, cloud, spot, nodes, shown):
    """Azure's dry run needs its SDK, which is too large to install for this."""
    target = SkyTarget(clouds=list(CATALOGS), sky_command=str(sky.program))
    target._block_document_name, store = "clouds", FinetuneStore(folder=str(sky.home / "store"))
    offer = min(
        (each for each in target.offers(Compute(), store) if each.gpus and (each.cloud, each.spot) == (cloud, spot)),
        key=lambda each: each.price,
    )
    request = target.reserve(target.request("a", store, compute=Compute(gpus=1, nodes=nodes), offer=offer), store)

    output = sky.run(*launch_arguments(request, target.settings, 0, tmp_path), "--dryrun")

    assert shown in " ".join(output.split())
    assert f"({nodes} node" in output
