"""Protocols other than HTTP, and TLS that is passed through."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_core.network import egress
from sandbox_core.network.http import OutageError
from sandbox_core.network.streams import reset_on_close
from tests.sandbox_core.network.rig import API, MIB, NO_NAME, OTHER, RESET, FakeMachine, rule
from tests.sandbox_core.network.sockets import DEADLINE_S, echo

plain_or_tls = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])


@pytest.fixture
def ends(rig):
    """The guest's end and the server's of a tunnel that has carried a first word."""

    def connect(tls):
        server = rig.serve(API, 7000, None, tls=tls)
        rig.allow(f"{API}:7000")
        guest = rig.open(API, 7000, tls=tls).send(b"hi")
        far = server.accept()
        assert far.read(2) == b"hi"
        far.send(b"ho")
        assert guest.read(2) == b"ho"
        return guest, far

    return connect


@plain_or_tls
def test_server_can_speak_first(rig, tls):
    rig.serve(
        API, 22, lambda server, connection: echo(server, connection.send(b"SSH-2.0\r\n")), tls=tls
    )
    rig.allow(f"{API}:22")
    connection = rig.open(API, 22, tls=tls)
    assert connection.until(b"\n") == b"SSH-2.0\r\n"
    assert connection.echoes()
    assert len(rig.uplink.dialled) == 1
    assert rig.traffic.hosts_reached == [f"{API}:22"]


def test_server_can_speak_first_on_a_web_port_under_star(rig, monkeypatch):
    monkeypatch.setattr(egress, "CLIENT_FIRST_S", 0.01)
    rig.serve(API, 443, lambda server, connection: connection.send(b"SSH-2.0\r\n"), tls=False)
    rig.allow("*")
    assert rig.dial(API, 443).rest() == b"SSH-2.0\r\n"


def test_tls_after_a_plain_start_is_with_the_server_itself(rig):
    asks_for_tls = b"\x00\x00\x00\x08\x04\xd2\x16\x2f"

    def postgresql(server, connection):
        if connection.read(8) == asks_for_tls:
            context = rig.public_authority.context_for(API)
            echo(server, connection.send(b"S").start_tls(context, server_side=True))

    rig.serve(API, 5432, postgresql)
    rig.allow(f"{API}:5432")
    connection = rig.dial(API, 5432).send(asks_for_tls)
    assert connection.read(1) == b"S"
    assert connection.start_tls(rig.trusts_public, server_hostname=API).echoes()


@plain_or_tls
def test_http_on_another_port_is_held_to_its_host_too(rig, tls):
    server = rig.serve(API, 8080, tls=tls)
    rig.allow(f"{API}:8080")
    connection = rig.open(API, 8080, tls=tls)
    assert [connection.ask().status, connection.ask(host=OTHER).status] == [200, 403]
    assert (len(server.requests), len(server.connections)) == (1, 1)


def test_a_port_with_rules_carries_only_http(rig):
    server = rig.serve(API, 8080)
    rig.allow(f"{API}:8080", more=rule('methods = ["GET"]'))
    assert rig.dial(API, 8080).send(b"\0\0\0\0").is_cut()
    assert "only HTTP" in rig.rules_cited
    assert not server.connections
    assert rig.fetch(API, 8080) == 200


@plain_or_tls
@pytest.mark.parametrize("first", ["guest", "server"])
def test_one_direction_goes_on_after_the_other_has_ended(rig, ends, tls, first):
    one, other = ends(tls)[:: 1 if first == "guest" else -1]
    one.send(b"question").send_eof()
    assert other.rest() == b"question"
    other.send(b"answer")
    assert one.read(6) == b"answer"
    other.send(b"farewell").send_eof()
    assert one.rest() == b"farewell"
    rig.wait_released(*rig.accepted, *rig.uplink.tracked)


@plain_or_tls
@pytest.mark.parametrize("first", ["guest", "server"])
def test_reset_is_passed_on_as_one(ends, tls, first):
    one, other = ends(tls)[:: 1 if first == "guest" else -1]
    reset_on_close(one.socket)
    one.close()
    assert other.is_cut()


@plain_or_tls
def test_much_data_arrives_whole_before_the_end(ends, tls):
    guest, far = ends(tls)
    data = random.Random(0).randbytes(8 * MIB)
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(lambda: far.send(data).send_eof())
        is_whole = guest.rest() == data
        sending.result(DEADLINE_S)
    assert is_whole


def test_slow_guest_gets_what_was_left_to_send_when_the_tunnel_ended(rig, ends):
    guest, far = ends(tls=False)
    size_bytes = 192 * 1024
    rig.accepted[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size_bytes)
    guest.send_eof()
    far.send(bytes(size_bytes)).send_eof()
    rig.wait_released(*rig.accepted)
    assert len(guest.rest()) == size_bytes


def test_hello_that_comes_in_pieces_is_still_checked(rig):
    rig.serve(API)
    rig.allow("*")
    connection = rig.dial(API, 443).send(b"\x16")
    assert rig.lookup(API)  # By now the gateway has most likely read that byte alone.
    assert connection.send(b"\x03\x01\x00\x00").is_cut()
    assert rig.uplink.dialled == []


def test_service_is_reached_by_name_with_no_egress_and_until_it_is_no_peer(rig):
    service = FakeMachine(rig.server(echo))
    rig.allow()
    assert rig.fetch("db", 80) == NO_NAME
    assert "not a service" in rig.rules_cited
    rig.change(services={"db": service})
    address, connection = rig.lookup("db"), rig.dial("db", 5432)
    assert connection.echoes()
    assert rig.traffic.hosts_reached == ["db:5432"]
    rig.change(services={"db": FakeMachine(service.server)})
    assert connection.is_cut()
    rig.wait_released(*service.tracked)
    rig.change(services={})
    assert rig.fetch("db", 80, address=address) == RESET
    assert service.calls == [(5432, False)]
    assert rig.uplink.lookups == []


def test_service_that_does_not_listen_is_an_outage(rig):
    service = FakeMachine(None)
    service.outage = OutageError("nothing listens")
    rig.allow()
    rig.change(services={"db": service})
    assert rig.dial("db", 5432).is_cut()
    assert rig.traffic.hosts_failed == ["db:5432: nothing listens"]
