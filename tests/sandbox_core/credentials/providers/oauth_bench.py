from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.oauth import open_oauth


@contextmanager
def open_bench(directory):
    with open_oauth() as oauth:
        table = oauth.table(directory)
        yield SimpleNamespace(
            table=table,
            refused=table | {"client_id": "stranger"},
            # The part that no encoding changes.
            own_secrets=["-of-the-client"],
            revocable=True,
            expires=True,
            table_at=lambda url: table | {"token_url": url},
            accepts=lambda fields: oauth.allows(fields["token"], "read"),
            accepts_beyond_scope=lambda fields: oauth.allows(fields["token"], "write"),
        )
