from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from sandbox_core.credentials.providers import github_app
from tests.support.github import open_github

_BEYOND = [
    ("gadgets", "contents", "read"),
    ("widgets", "contents", "write"),
    ("widgets", "issues", "read"),
]


@contextmanager
def open_bench(directory):
    with open_github() as github, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(github_app, "REPLICATION_S", 0)  # This stand-in has no delay.
        table = github.table(directory)
        yield SimpleNamespace(
            table=table,
            refused=table | {"app_id": 7},
            # The second is how each JWT begins, which the stand-in quotes when it refuses one.
            own_secrets=[github.private_key.splitlines()[1], "eyJhbGci"],
            revocable=True,
            expires=True,
            table_at=lambda url: table | {"api_url": url},
            accepts=lambda fields: github.allows(fields["token"], "widgets", "contents", "read"),
            accepts_beyond_scope=lambda fields: any(
                github.allows(fields["token"], *each) for each in _BEYOND
            ),
        )
