"""Keeping the served model the one that its tag stands for."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from prefect_finetune.client.loaded import LoadedModel
from prefect_finetune.errors import FinetuneError
from prefect_finetune.serve.batching import Batcher
from prefect_finetune.spec.fields import is_tag
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import read_tag

_LOOK_SECONDS = 1
_RETRY_SECONDS = 30


class Follower:
    """A new model is loaded beside the old one, which answers until then. A model whose engine has died is reloaded."""

    def __init__(
        self,
        store: Store,
        reference: str,
        batcher: Batcher,
        load: Callable[[Artifact], AbstractContextManager[LoadedModel]],
        tell: Callable[[str], object],
    ) -> None:
        name = reference.removeprefix("@")
        self._path: str | None = resolve(store, reference, "model").path
        self.tag = name if is_tag(name) and read_tag(store, name).artifact else None
        self.problem: str | None = None
        """Why the served model is not the tag's, or why that is unknown."""
        self._store = store
        self._batcher = batcher
        self._load = load
        self._tell = tell
        self._loaded = ExitStack()
        self._stopped = threading.Event()
        self._failed: tuple[str | None, float] | None = None
        """What could not be loaded, and when."""
        self._switch_to(self._path)
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _switch_to(self, path: str | None) -> None:
        with ExitStack() as loading:
            model = loading.enter_context(self._load(self._store.load(path))) if path else None
            if model:
                model.warm_up()
            self._batcher.switch_to(model)
            self._loaded.close()
            self._loaded = loading.pop_all()
        self._path = path

    def _look(self) -> None:
        path = read_tag(self._store, self.tag).artifact if self.tag else self._path
        model = self._batcher.model
        if path == self._path and (model is None or model.is_alive):
            self.problem = None
            return
        if self._failed and self._failed[0] == path and time.monotonic() < self._failed[1] + _RETRY_SECONDS:
            return
        self._failed = (path, time.monotonic())
        self._switch_to(path)
        self._failed = None
        self.problem = None
        self._tell(f"Now serving {path}." if path else "The tag stands for no model, so none is served.")

    def _follow(self) -> None:
        while not self._stopped.wait(_LOOK_SECONDS):
            try:
                self._look()
            except (FinetuneError, OSError) as error:
                if str(error) != self.problem:
                    self._tell(f"Warning: the model stays as it is. {error}")
                self.problem = str(error)

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._loaded.close()
