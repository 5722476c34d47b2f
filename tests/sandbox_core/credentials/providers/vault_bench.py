from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.vault import open_vault


@contextmanager
def open_bench(directory):
    with open_vault(directory) as vault:
        table = vault.table(directory)
        yield SimpleNamespace(
            table=table,
            refused=table | {"path": "rabbitmq/creds/writer"},
            own_secrets=[vault.token],
            revocable=True,
            expires=True,
            table_at=lambda url: table | {"url": url},
            accepts=lambda fields: vault.allows(**fields, right="read"),
            accepts_beyond_scope=lambda fields: vault.allows(**fields, right="write"),
        )
