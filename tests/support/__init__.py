"""What the tests stand on: small models and data, real servers, and stand-ins for what cannot run here."""

import os

import pytest

# So that an assertion which fails in one of these shows its values.
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("bench", "contract", "site")))


def missing(reason):
    """Skip for want of a program or a download. In CI, which provides them, fail instead."""
    if os.environ.get("FINETUNE_TEST_STRICT"):
        pytest.fail(reason)
    pytest.skip(reason)
