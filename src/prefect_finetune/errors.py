"""Failures that a person can act on. Each is shown as one line, with its cause and remedy."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


def redacted(text: str) -> str:
    """Hide the password and the query of each URL, where signatures and tokens stand."""
    text = re.sub(r"(?<=://)[^\s/]*@", "***@", text)
    return re.sub(r"""(://[^\s?]*+\?)[^\s'"]+""", r"\1***", text)


def printable(text: str) -> str:
    """Every message, table and page passes through this."""
    return spelled_out(redacted(text))


def spelled_out(text: str) -> str:
    """Spell out the characters that steer a terminal or turn text around."""
    steering = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(steering, lambda match: match[0].encode("unicode_escape").decode(), text)


class FinetuneError(Exception):
    """An expected failure. It crosses processes as its class's name and its message."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(printable(" ".join(line.strip() for line in message.splitlines() if line.strip())))

    @property
    def name(self) -> str:
        return type(self).__name__


class InputError(FinetuneError):
    """A parameter, setting or file from the user is wrong."""

    exit_status = 2


@contextmanager
def about(parameter: str) -> Iterator[None]:
    """Around reading another parameter's value as `data` or `model`, so that an error names the right one."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{parameter}: {re.sub('^(data|model): ', '', str(error))}") from None


class HubError(FinetuneError):
    """The Hugging Face Hub did not answer."""


class StoreError(FinetuneError):
    """The store could not be read or written."""


class DamagedArtifact(FinetuneError):
    """A stored file disagrees with its manifest."""


class DiskFull(FinetuneError):
    """A disk or a quota has no room left."""


class NonFiniteLoss(FinetuneError):
    """A loss, or a model's outputs, are not numbers."""

    @classmethod
    def in_outputs(cls, model: str = "The model") -> "NonFiniteLoss":
        return cls(f"{model} gives NaN or infinite outputs. Set precision=fp32, or train it again.")


class Diverged(FinetuneError):
    """Training left the loss far higher than it began."""


class NoGradient(FinetuneError):
    """The rewards have told no answer from another, so there was nothing to learn from."""


class ExportRefused(FinetuneError):
    """An export does not behave as its model does."""


class OutOfMemory(FinetuneError):
    """The device could not hold a micro-batch."""


class Interrupted(FinetuneError):
    """The job was stopped by a signal. Running it again resumes it."""

    @classmethod
    def by_the_user(cls) -> "Interrupted":
        return cls("Stopped. The same command continues from where it got to.")


class Cancelled(FinetuneError):
    """A person cancelled the run, or declined its plan."""

    @classmethod
    def by_a_person(cls) -> "Cancelled":
        return cls("The run was cancelled. Run it again to resume from its last checkpoint.")


class LimitReached(FinetuneError):
    """The run used up its `max_cost` or `max_duration`. Running it again continues it."""

    def __init__(self, message: str, limit: str | None = None) -> None:
        super().__init__(message)
        self.limit = limit
        """The parameter, where it is known."""


class MachineLost(FinetuneError):
    """A remote job's machine or container went away."""


class NoCapacity(FinetuneError):
    """A target had no machine to give."""


class EngineCrash(FinetuneError):
    """The engine ended in a way that it could not explain."""


class TargetError(FinetuneError):
    """The Prefect API, a work pool or its infrastructure could not run the job."""


class Unreachable(TargetError):
    """A machine did not answer, so a command may or may not have run there."""


def from_name(name: str, message: str) -> FinetuneError:
    """Rebuild an error that another process reported."""
    known = {cls.__name__: cls for cls in FinetuneError.__subclasses__()}
    return known.get(name, EngineCrash)(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a name that is not among `choices`."""
    choices = list(choices)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(choices)}."


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An exception and those behind it, outermost first."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    # torch has a type for it on a GPU alone, and cuBLAS and DeepSpeed have none.
    texts = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or any(text in str(error) for text in texts)
    )


def is_disk_full(error: BaseException) -> bool:
    # Libraries written in Rust or C++ keep only the system's text, in an exception type of their own.
    texts = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]
    return any(text in str(cause) for cause in causes(error) for text in texts)


@contextmanager
def naming_full_disks(place: object) -> Iterator[None]:
    """Report running out of room as `DiskFull`, whichever library noticed it."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise DiskFull(
            f"No space left on the disk that holds {place}. Free some space there and run again; "
            "finished steps and checkpoints are kept."
        ) from error
