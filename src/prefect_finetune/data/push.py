"""Sending a model to the Hugging Face Hub."""

import tempfile
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from prefect_finetune.data.hub import TIMEOUT_SECONDS, TOKEN_REMEDY
from prefect_finetune.errors import HubError, InputError, naming_full_disks
from prefect_finetune.store.artifacts import files_in

# An earlier model's files with these names could be loaded in place of the new ones.
_STALE = [
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_*", "config.json", "generation_config.json"),
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("modules.json", "[0-9]_*/*", "sentence_bert_config.json", "config_sentence_transformers.json"),
]


def push_folder(
    name: str, write: Callable[[Path], None], message: str, public: bool, token: str | None
) -> dict[str, Any]:
    """Make one commit of what `write` puts in a folder. That is called once the repository is known to be right."""
    api = HfApi(token=token)
    try:
        with naming_full_disks("the temporary folder"), tempfile.TemporaryDirectory() as folder:
            name = api.create_repo(name, private=not public, exist_ok=True).repo_id
            private = bool(api.repo_info(name, timeout=TIMEOUT_SECONDS).private)
            if not (private or public):
                raise InputError(
                    f'"{name}" is a public repository. Add --public to publish the model, or name another.'
                )
            write(Path(folder))
            files = files_in(Path(folder))
            stale = [old for old in api.list_repo_files(name) if any(fnmatch(old, pattern) for pattern in _STALE)]
            # Not `upload_folder`, which may make several commits, and so leave half of each of two models.
            changes: list[CommitOperation] = [CommitOperationDelete(old) for old in stale if old not in files]
            changes += [CommitOperationAdd(path, file) for path, file in files.items()]
            commit = api.create_commit(name, changes, commit_message=message)
    except HFValidationError:
        raise InputError(f'"{name}" is not a repository\'s name. Write it as OWNER/NAME.') from None
    except (HfHubHTTPError, httpx.TransportError, LocalTokenNotFoundError) as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(error, LocalTokenNotFoundError):
            raise InputError(
                f'The Hub does not let you write to "{name}". With a write token, {TOKEN_REMEDY}.'
            ) from error
        cause = f"HTTP {status}" if status else type(error).__name__
        raise HubError(
            f"The push to {constants.ENDPOINT} failed ({cause}). Check the network, and push again."
        ) from error
    return {"repo": name, "url": f"{constants.ENDPOINT}/{name}", "commit": commit.oid, "private": private}
