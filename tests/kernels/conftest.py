from types import SimpleNamespace

import pytest

from mpiad.capture.numba import numba_calls


@pytest.fixture
def generated(monkeypatch):
    """Fail the test if a kernel is recorded as Python."""
    notice = SimpleNamespace(format=lambda _, reason: pytest.fail(str(reason)))
    monkeypatch.setattr(numba_calls, "_UNTRANSLATED", notice)
