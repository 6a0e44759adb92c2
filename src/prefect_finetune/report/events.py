"""The events that automations can follow, and datasets and models as Prefect's assets."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from prefect.assets import Asset, AssetProperties
from prefect.context import AssetContext
from prefect.events import emit_event

from prefect_finetune.report.tag_page import renew_tag_page
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.tags import claim_unannounced

_PREFIX = "prefect-finetune"


def emit(event: str, subject: str, identifier: object, payload: dict[str, Any], name: str | None = None) -> None:
    """`subject` and `identifier` make the resource's id, as in prefect-finetune.tag.production."""
    resource = {"prefect.resource.id": f"{_PREFIX}.{subject}.{identifier}"}
    resource["prefect.resource.name"] = name or str(identifier)
    emit_event(f"{_PREFIX}.{event}", resource, payload=payload)


def announce_tag(store: Store, name: str) -> None:
    """Renew a tag's page, and emit an event for each of its moves that has had none."""
    renew_tag_page(store, name)  # first, since it fails if no server is there to hear
    for before, move in claim_unannounced(store, name):
        uri = move.artifact and f"{store.uri}/{move.artifact}"
        facts = {"tag": name, "how": move.how, "artifact": move.artifact, "uri": uri, "before": before, "run": move.by}
        emit("tag.moved", "tag", name, facts)


def _asset(store: Store, path: str) -> Asset:
    uri = f"{store.uri}/{path}"
    folder, _, artifact_id = path.partition("/")
    key = quote(uri if "://" in uri else f"file://{uri}", safe=":/").replace("%", "~")  # a key may hold no %
    return Asset(key=key, properties=AssetProperties(name=f"{folder.removesuffix('s')} {artifact_id}"))


def materialize(store: Store, artifact: Artifact, made_from: Iterable[str | None] = ()) -> None:
    """Let the running task materialize an artifact. `@materialize` cannot, since an id follows from the content."""
    context = AssetContext.get()
    if context:
        context.downstream_assets.add(_asset(store, artifact.path))
        context.direct_asset_dependencies.update(_asset(store, path) for path in made_from if path)
        context.update_tracked_assets()
