"""What bounds a machine's connections, and what ends them."""

from contextlib import suppress

import pytest

from policies.network.presets import Source
from policies.network.route import EgressRoute
from sandbox_core.network import egress
from sandbox_core.network.messages import MAX_REQUEST_HEAD_BYTES, MAX_RESPONSE_HEAD_BYTES
from sandbox_core.network.traffic import TrafficMonitor
from tests.sandbox_core.network.rig import (
    API,
    MIB,
    OTHER,
    RESET,
    either_scheme,
    either_version,
    rule,
)
from tests.sandbox_core.network.sockets import CUT, DEADLINE_S, UPGRADE, echo, request


def fail(*arguments):
    raise RuntimeError("a fault of ours")


@either_version
@either_scheme
def test_review_closes_exactly_the_connections_that_are_no_longer_allowed(rig, port):
    rig.serve(API, port)
    rig.serve(OTHER, port)
    rig.allow(API, OTHER)
    kept, cut = rig.open(API, port), rig.open(OTHER, port)
    assert kept.ask().status == cut.ask().status == 200
    rig.allow(API, OTHER, offer=[API])
    assert cut.is_cut()
    rig.wait_released(rig.uplink.tracked[1])
    assert kept.ask().status == 200
    assert rig.traffic.hosts_denied == [OTHER]


def test_a_download_that_is_under_way_is_cut(rig):
    def endless(server, connection):
        connection.send(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            connection.send(bytes(65536))

    rig.serve(API, 80, endless)
    rig.allow(API)
    connection = rig.open(API, 80).send(request(API))
    connection.read(MIB)
    rig.allow()
    rig.wait_released(*rig.accepted, *rig.uplink.tracked)
    assert connection.is_cut()


@pytest.mark.parametrize(
    ("port", "before", "after"),
    [
        (22, "", rule('methods = ["GET"]')),
        (22, "", f'[upstream.pin]\n"{API}:22" = "10.0.0.1"'),
        (443, rule("passthrough = true"), ""),
    ],
    ids=["rule added", "pin added", "passthrough withdrawn"],
)
def test_a_tunnel_is_cut_when_it_could_not_be_opened_so_again(rig, port, before, after):
    rig.serve(API, port, echo)
    rig.allow(API, f"{API}:22", more=before)
    connection = rig.open(API, port, trust=rig.trusts_public)
    assert connection.echoes()
    rig.allow(API, f"{API}:22", OTHER, more=before)
    assert connection.echoes()
    rig.allow(API, f"{API}:22", more=after)
    assert connection.is_cut()


def test_a_websocket_is_cut_with_its_rule(rig):
    rig.serve(API)
    rig.allow(API, more=rule("websocket = true"))
    upgraded, plain = rig.open(API), rig.open(API)
    assert [upgraded.ask("GET /", *UPGRADE).status, plain.ask().status] == [101, 200]
    rig.allow(API)
    assert upgraded.is_cut()
    assert plain.ask().status == 200


@either_version
def test_a_new_rule_binds_the_next_request_of_a_kept_connection(rig):
    rig.serve(API)
    rig.allow(API)
    connection = rig.open(API)
    assert [connection.ask("PUT /").status, connection.ask().status] == [200, 200]
    rig.allow(API, more=rule('methods = ["GET"]'))
    assert [connection.ask().status, connection.ask("PUT /").status] == [200, 403]


def test_a_connection_to_a_private_mirror_is_cut_with_its_preset(rig):
    rig.serve(API, at="10.0.0.1")
    rig.set_host(presets={"@pip": (Source(API, 443, True, is_mirror=True),)})
    rig.allow("@pip", API)
    connection = rig.open(API)
    assert connection.ask().status == 200
    rig.allow(API)
    assert connection.is_cut()


@either_version
@pytest.mark.parametrize(
    "where", [(EgressRoute, "admit"), (TrafficMonitor, "allowed")], ids=["rules", "audit"]
)
def test_a_fault_cuts_that_connection_and_nothing_gets_out(rig, faults, monkeypatch, where):
    server = rig.serve(API)
    rig.allow(API)
    with monkeypatch.context() as patch:
        patch.setattr(*where, fail)
        assert rig.fetch(API) == RESET
    assert not server.connections
    rig.wait_released(rig.accepted[-1])
    assert faults.pop().exc_info[0] is RuntimeError
    assert rig.fetch(API) == 200


@either_version
def test_a_fault_in_checking_an_address_denies(rig, faults):
    class Broken:
        __contains__ = fail

    rig.serve(API)
    rig.allow(API)
    assert rig.fetch(API) == 200
    rig.uplink.own = Broken()
    assert rig.fetch(API) == RESET
    assert len(rig.uplink.dialled) == 1
    rig.wait_released(rig.accepted[-1])
    assert faults.pop().exc_info[0] is RuntimeError


def test_a_fault_in_a_review_cuts_the_connection(rig, faults, monkeypatch):
    rig.serve(API, 22, echo)
    rig.allow(f"{API}:22")
    connection = rig.dial(API, 22)
    assert connection.echoes()
    monkeypatch.setattr(egress.EgressConnection, "follow", fail)
    rig.change()
    assert connection.is_cut()
    assert faults.pop().exc_info[0] is RuntimeError


def test_a_fault_in_a_lookup_fails_that_lookup_alone(rig, faults, monkeypatch):
    rig.allow(API)
    with monkeypatch.context() as patch:
        patch.setattr(rig.gateway.fake_ips, "address", fail)
        assert rig.lookup(API) is None
    assert rig.lookup(API)
    assert faults.pop().exc_info[0] is RuntimeError


@pytest.mark.parametrize("how", ["cancelled", "listeners closed"])
def test_the_gateways_end_resets_every_connection_and_leaves_no_descriptor(rig, how):
    free = rig.proxy.free_connections
    rig.serve(API)
    rig.serve(API, 22, echo)
    slow = rig.serve(OTHER, 443, None, tls=False)
    rig.allow(API, f"{API}:22", OTHER)
    unspoken, half_hello = rig.dial(API, 80), rig.dial(API, 443).send(b"\x16\x03")
    shaking_hands = rig.open(OTHER).send(request(OTHER))
    slow.accept().read(1)
    kept, tunnel = rig.open(API), rig.dial(API, 22)
    assert kept.ask().status == 200
    assert tunnel.echoes()
    assert rig.proxy.free_connections == free - 5
    if how == "cancelled":
        rig.stop()
    else:
        rig.call(rig.listeners.connections.close)
    rig.serving.result(DEADLINE_S)
    assert [each.fileno() for each in rig.accepted + rig.uplink.tracked] == [-1] * 8
    assert all(each.is_cut() for each in (unspoken, half_hello, shaking_hands, kept, tunnel))
    assert rig.proxy.free_connections == free


@pytest.mark.parametrize("whose", ["max_connections", "this host"])
def test_connections_are_capped_and_a_closed_one_frees_its_place(rig, whose):
    rig.serve(API, 22, echo)
    rig.allow(f"{API}:22", more="max_connections = 2" if whose == "max_connections" else "")
    if whose == "this host":
        rig.proxy.free_connections = 2
    connections = [rig.dial(API, 22), rig.dial(API, 22)]
    assert all(connection.echoes() for connection in connections)
    assert rig.dial(API, 22).is_cut()
    assert whose in rig.rules_cited
    connections[0].close()
    rig.wait_released(rig.accepted[0])
    assert rig.dial(API, 22).echoes()


@either_scheme
def test_the_head_of_a_request_is_capped(rig, port):
    server = rig.serve(API, port)
    rig.allow(API)
    for share, status in ((0.9, 200), (1.2, 400)):
        padding = "x" * int(share * MAX_REQUEST_HEAD_BYTES)
        assert rig.fetch(API, port, "GET /", f"X-Padding: {padding}") == status
    assert len(server.requests) == 1


def test_the_head_of_an_answer_is_capped(rig):
    def endless(server, connection):
        connection.send(
            b"HTTP/1.1 200 OK\r\nX-Padding: " + b"x" * 2 * MAX_RESPONSE_HEAD_BYTES
        ).rest()

    rig.serve(API, 80, endless)
    rig.allow(API)
    assert rig.fetch(API, 80) == 502


def test_an_idle_connection_is_cut_and_a_busy_one_is_not(rig):
    rig.serve(API, 22, echo)
    rig.allow(f"{API}:22", more="idle_timeout_s = 1")
    busy = rig.dial(API, 22)
    assert busy.echoes()
    idle = rig.dial(API, 22)
    for _ in range(DEADLINE_S * 20):
        if rig.accepted[1].released.wait(0.05):
            break
        assert busy.echoes()
    assert rig.accepted[1].released.is_set()
    assert idle.is_cut()
    assert busy.echoes()


def test_a_handshake_that_stalls_is_cut(rig, monkeypatch):
    monkeypatch.setattr(egress, "HANDSHAKE_TIMEOUT_S", 0.01)
    rig.allow(API)
    assert rig.dial(API, 443).send(b"\x16\x03").is_cut()


@either_version
@either_scheme
def test_uploads_are_capped_across_connections(rig, port):
    server = rig.serve(API, port)
    rig.allow(API, more="max_upload_mib = 1")
    body = bytes(MIB * 2 // 3)
    assert rig.fetch(API, port, "PUT /", body=body) == 200
    assert rig.fetch(API, port, "PUT /", body=body) == 403
    assert "max_upload_mib" in rig.rules_cited
    assert len(server.requests) == 1
    assert len(body) < rig.gateway.uploaded_bytes <= MIB
    rig.allow(API, more="max_upload_mib = 2")
    assert rig.fetch(API, port, "PUT /", body=body) == 200


def test_a_tunnel_is_capped_in_what_it_sends_and_not_in_what_it_receives(rig):
    def count(server, connection):
        connection.send(bytes(2 * MIB))
        while data := connection.socket.recv(MIB):
            sizes.append(len(data))

    sizes = []
    rig.serve(API, 22, count)
    rig.allow(f"{API}:22", more="max_upload_mib = 1")
    connection = rig.dial(API, 22)
    connection.read(2 * MIB)
    with suppress(*CUT):
        connection.send(bytes(2 * MIB))
    rig.wait_released(*rig.accepted)
    assert "max_upload_mib" in rig.rules_cited
    assert sum(sizes) <= MIB


@either_version
def test_the_name_that_is_looked_up_counts_as_an_upload(rig):
    rig.allow("*.example.com", more="max_upload_mib = 1")
    rig.gateway.uploaded_bytes = MIB - len(API)
    assert [rig.fetch(API), rig.fetch(API)] == [502, RESET]
    assert rig.uplink.lookups == [API]


def test_even_a_short_connection_counts_as_use_of_the_machine(rig):
    rig.serve(API, 80)
    rig.allow(API)
    assert rig.dial("11.1.2.3", 80).is_cut()
    assert not rig.owner.was_used
    assert rig.fetch(API, 80) == 200
    assert rig.owner.was_used
