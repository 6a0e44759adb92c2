"""The Hugging Face Hub: turning a name into a commit, and its failures into plain words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
    RevisionResolutionError,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # whichever fork the Hub client uses

from prefect_finetune.errors import FinetuneError, HubError, InputError, causes, naming_full_disks

TIMEOUT_SECONDS = 20
TOKEN_REMEDY = "set HF_TOKEN or save a huggingface-credentials block named default"


@dataclass(frozen=True)
class Repo:
    type: Literal["model", "dataset"]
    name: str
    token: str | None = field(default=None, repr=False)

    def pin(self, revision: str | None) -> str:
        """The commit that a revision stands for now. A remembered answer counts only in offline mode."""
        if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
            return revision
        api = HfApi(token=self.token)

        def remembered(refresh: bool = False) -> str:
            return api.resolve_revision(
                self.name, repo_type=self.type, revision=revision, local_files_only=not refresh
            ).resolved

        with self.explained():
            if constants.is_offline_mode():
                return remembered()
            commit = str(api.repo_info(self.name, repo_type=self.type, revision=revision, timeout=TIMEOUT_SECONDS).sha)
            try:
                stale = remembered() != commit
            except RevisionResolutionError:
                stale = True
            if stale:
                remembered(refresh=True)
            return commit

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            with naming_full_disks("the Hugging Face cache (HF_HOME moves it) or the temporary folder"):
                yield
        except FinetuneError:
            raise
        except Exception as error:
            for cause in causes(error):
                if known := self._explain(cause):
                    raise known from error
            raise

    def _explain(self, error: BaseException) -> FinetuneError | None:
        parameter = "model" if self.type == "model" else "data"
        revision = "revision" if self.type == "model" else "data_revision"
        subject = f'{parameter}: "{self.name}"'
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if isinstance(error, RevisionNotFoundError):
            return InputError(f'{revision}: "{self.name}" has no such branch, tag or commit. Check it on the Hub.')
        if isinstance(error, GatedRepoError):
            return InputError(f"{subject} is gated. Accept its terms on the Hub, then {TOKEN_REMEDY}.")
        if isinstance(error, HFValidationError):
            return InputError(f"{subject} is neither a folder here nor a valid Hub id. Check the path.")
        if status in (401, 403, 404):
            return InputError(
                f"{subject} is neither a folder here nor a {self.type} that the Hub will serve (HTTP {status}). "
                f"Check the name; if it is private, {TOKEN_REMEDY}."
            )
        if constants.is_offline_mode() and isinstance(error, RevisionResolutionError | OSError):
            return HubError(f"{subject} is not on this machine and HF_HUB_OFFLINE is set. Unset it for one run.")
        if status or isinstance(error, httpx.TransportError | LocalEntryNotFoundError | ConnectionError):
            cause = f"HTTP {status}" if status else f"{type(error).__name__}: {str(error).partition('. ')[0]}"
            return HubError(
                f"Cannot reach the Hub at {constants.ENDPOINT} for {self.name} ({cause}). Check the network, "
                "give a folder instead, or set HF_HUB_OFFLINE=1 to use what this machine already has."
            )
        return None


def local_path(parameter: str, name: str, base_folder: Path, suffixes: tuple[str, ...] = ()) -> Path | None:
    """The file or folder that `name` stands for, or None if it may be a Hub id. `suffixes` mark file names."""
    if "://" in name:
        raise InputError(f'{parameter}: "{name}" is a URL that cannot be read. Download it, and give its path.')
    path = (base_folder / Path(name).expanduser()).resolve()
    if path.exists():
        return path
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or set(Path(name.lower()).suffixes) & set(suffixes):
        raise InputError(f"{parameter}: there is no file or folder at {path}. Check the path.")
    return None


def refuse_revision(parameter: str, revision: str | None, name: str) -> None:
    if revision is not None:
        raise InputError(f'{parameter}: "{name}" is not on the Hub, so it has no revisions. Leave it out.')
