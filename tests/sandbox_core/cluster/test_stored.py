"""What the first release stored in a coordinator's home and in a node's still loads."""

import json
import sqlite3
from contextlib import closing

import pytest

from sandbox_core.api import Caller
from sandbox_core.cluster.coordinator import records
from sandbox_core.cluster.coordinator.claims import OpenClaims
from sandbox_core.cluster.coordinator.directory import Directory
from sandbox_core.cluster.coordinator.members import Members
from sandbox_core.cluster.identity import TlsIdentity
from sandbox_core.cluster.inventory import Inventory
from sandbox_core.cluster.node.node import Membership
from sandbox_core.home import Home
from sandbox_core.store import open_store
from sandbox_core.store.migrations import migrate

INVENTORY = """{
  "machines": [{
    "tenant": "acme", "name": "db", "id": "m1", "ancestors": "", "parent": null,
    "manifest": {"format": 1, "image": "base", "backend": "qemu", "vmm_version": "7.2", "cpu": "x",
      "size": {"vcpus": 1, "memory_mib": 256, "disk_gib": 1}},
    "state": "hibernated", "is_awake": false, "created_at": 1.0, "expires_at": null,
    "reach": {"allow": ["example.com"], "ceiling": null, "approved": [], "networks": ["data"],
      "service": true},
    "networks": ["data"], "labels": ["l1"], "checkpoints": {"five": 5}, "former_nodes": []}],
  "snapshots": [], "images": {}, "claims": [], "tickets": ["t"], "departures": [["t", "m1", "two"]],
  "platform": {"backend": "qemu", "vmm_version": "7.2", "cpu": "x"}, "max_awake_memory_mib": 1024
}"""
CLAIM = """{
  "id": "c1", "tenant": "acme", "node": "one", "retry": [" r", "d"], "saved_state": null,
  "machines": {"new": {"vcpus": 1, "memory_mib": 256, "disk_gib": 1}}
}"""
MEMBERSHIP = """{
  "front_certificate": "FIRST", "address": "127.0.0.1:1",
  "view": {
    "nodes": [{"notes": [], "name": "one", "address": "127.0.0.1:1", "certificate": "SECOND"}],
    "ip_addresses": ["192.0.2.1"], "url": "http://{label}.example.com",
    "services": [
      {"tenant": "acme", "name": "db", "machine_id": "m1", "networks": ["data"], "node": "one"}]}
}"""


@pytest.mark.anyio
async def test_a_coordinator_finds_its_nodes_with_their_machines_and_claims(tmp_path):
    identity, home = TlsIdentity.open(tmp_path / "front", "front"), Home(tmp_path)
    contact = {"notes": [], "name": "one", "address": "127.0.0.1:1"}
    contact["certificate"] = TlsIdentity.open(tmp_path / "node", "one").certificate
    with closing(sqlite3.connect(tmp_path / "front" / "store.sqlite3")) as db, db:
        migrate(db, records.MIGRATIONS[:1])
        db.execute("INSERT INTO nodes VALUES ('one', ?, ?, 1)", (json.dumps(contact), INVENTORY))
        db.execute("INSERT INTO claims VALUES ('c1', 'one', ?)", (CLAIM,))

    assert home.is_coordinator()
    assert TlsIdentity.open(home.coordinator, "coordinator") == identity
    async with open_store(home.coordinator / "store.sqlite3", records.MIGRATIONS) as store:
        directory = Directory()
        claims = OpenClaims(directory, store)
        await claims.load()
        # Loading calls no node, so it needs none of the parts that do.
        await Members(identity, tmp_path, directory, claims, None, None, store, None, None).load()

    node, machine = directory.find("acme", "db", Caller(operator=True))
    assert (node.name, node.is_drained, node.handed_over) == ("one", True, {"m1": "two"})
    assert (machine.permissions.allow, machine.checkpoints) == (("example.com",), {"five": 5})
    assert [(list(c.machines), c.retry.digest) for c in claims.of("acme")] == [(["new"], "d")]
    assert Inventory.model_validate_json(node.inventory.model_dump_json()) == node.inventory


def test_a_node_reads_its_membership_and_writes_it_back_the_same():
    membership = Membership.model_validate_json(MEMBERSHIP)
    assert membership.coordinator_certificate == "FIRST"
    assert json.loads(membership.model_dump_json()) == json.loads(MEMBERSHIP)
