"""What every provider must do, asked through the real issuer and journal.

A bench is a module with `open_bench(directory)`: a context manager, not async, that starts its
servers on loopback, yields a `Bench` and stops them. It is opened once for all of these tests.
"""

import importlib
import logging
import socket
from typing import Protocol

import pytest

from sandbox_core import ProviderError
from sandbox_core.credentials import issuer

pytestmark = pytest.mark.anyio


class Bench(Protocol):
    # A `[credentials.NAME]` that works, as TOML would read it.
    table: dict
    # One that is valid, and that the server refuses.
    refused: dict
    # What the provider itself needs, such as a client secret, in both of those tables.
    own_secrets: list[str]
    revocable: bool
    expires: bool

    def table_at(self, url: str) -> dict:
        """`table`, with its server at this `http://127.0.0.1:PORT` instead."""

    def accepts(self, fields: dict[str, str]) -> bool:
        """Whether the server lets this secret do what `table` asks for."""

    def accepts_beyond_scope(self, fields: dict[str, str]) -> bool:
        """Whether it lets it do something that the provider could have asked for, and did not."""


BENCHES = {
    "static": "static_bench",
    "github_app": "github_bench",
    "oauth2": "oauth_bench",
    "vault": "vault_bench",
    "aws_sts": "aws_bench",
}
SLOW = {"vault", "aws_sts"}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in BENCHES],
)
def bench(request, tmp_path_factory):
    module = importlib.import_module(
        f"tests.sandbox_core.credentials.providers.{BENCHES[request.param]}"
    )
    with module.open_bench(tmp_path_factory.mktemp(request.param)) as bench:
        yield bench


def assert_hidden(secrets, *shown):
    for secret in secrets:
        assert not any(secret in text for text in shown)


async def refusal(harness, bench, table, caplog):
    with caplog.at_level(logging.DEBUG), pytest.raises(ProviderError) as caught:
        await harness.mint(table)
    error = caught.value
    assert (error.__cause__, error.__context__, harness.journal.load()) == (None, None, [])
    assert_hidden(bench.own_secrets, repr(error), caplog.text)
    assert "met a fault" not in str(error)
    return str(error)


async def test_secret_works_and_has_only_the_scope_asked_for(harness, bench):
    issued = await harness.mint(bench.table)
    assert bench.accepts(issued.fields)
    assert not bench.accepts_beyond_scope(issued.fields)
    assert not bench.accepts({name: value[::-1] for name, value in issued.fields.items()})


async def test_secret_says_whether_it_expires_and_can_be_revoked(harness, bench):
    issued = await harness.mint(bench.table)
    assert (issued.record.lease is not None) == bench.revocable
    assert (issued.record.expires_at is not None) == bench.expires
    assert not issued.is_due


async def test_release_kills_that_secret_and_no_other(harness, bench):
    first, second = await harness.mint(bench.table), await harness.mint(bench.table)
    await harness.issuer.release(first.record)
    assert bench.accepts(first.fields) != bench.revocable
    assert bench.accepts(second.fields)
    assert harness.journal.load() == [second.record] * bench.revocable


async def test_later_daemon_revokes_from_the_journal_alone(harness, bench):
    issued = await harness.mint(bench.table)
    await harness.restart()
    assert bench.accepts(issued.fields) != bench.revocable
    assert harness.journal.load() == []


async def test_revoking_twice_succeeds(harness, bench, caplog):
    issued, first_daemon = await harness.mint(bench.table), harness.issuer
    await harness.restart()
    await first_daemon.release(issued.record)
    assert "Could not revoke" not in caplog.text


async def test_provider_that_is_down(harness, bench, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        table = bench.table_at(f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "operator" in await refusal(harness, bench, table, caplog)


async def test_provider_that_is_slow(harness, bench, caplog, monkeypatch):
    monkeypatch.setattr(issuer, "PROVIDER_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        table = bench.table_at(f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "did not answer within" in await refusal(harness, bench, table, caplog)


async def test_provider_that_refuses(harness, bench, caplog):
    assert "operator" in await refusal(harness, bench, bench.refused, caplog)


async def test_no_secret_is_shown_and_only_a_lease_is_kept(harness, bench, caplog):
    # The servers' own logs are not the daemon's.
    caplog.handler.addFilter(lambda entry: entry.threadName.startswith(("MainThread", "AnyIO")))
    with caplog.at_level(logging.DEBUG):
        issued = await harness.mint(bench.table)
        kept = issued.record.model_dump_json(exclude={"lease"})
        await harness.issuer.release(issued.record)
    caplog.handler.filters.clear()
    minted = [issued.fields[name] for name in harness.read(bench.table).secret_fields]
    assert_hidden([*minted, *bench.own_secrets], repr(issued), kept, caplog.text)
    assert_hidden(bench.own_secrets, issued.record.lease or "")
