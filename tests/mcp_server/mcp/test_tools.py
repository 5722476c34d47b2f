import json

from jsonschema import Draft202012Validator

from mcp_server.mcp.tools import INSTRUCTIONS, definitions
from sandbox_core.api import REQUESTS, cluster, jobs
from sandbox_core.api.catalog import TOOLS
from sandbox_core.cluster import messages
from sandbox_core.cluster.coordinator.startup import handlers as coordinator_handlers
from sandbox_core.daemon.startup import handlers
from sandbox_core.guest.agent.protocol import MAX_PENDING_STDIN_BYTES

DEFINITIONS = definitions(TOOLS)


def test_the_tool_list_fits_every_client():
    listed = [each.model_dump(by_alias=True, exclude_none=True) for each in DEFINITIONS]
    assert len(json.dumps(listed, separators=(",", ":")).encode()) <= 20 * 1024
    assert all(20 < len(each.description) < 2000 for each in DEFINITIONS)
    assert len(INSTRUCTIONS) < 2000


def test_schemas_are_flat_closed_and_described():
    for definition in DEFINITIONS:
        schema = definition.input_schema
        Draft202012Validator.check_schema(schema)
        assert schema["additionalProperties"] is False
        assert not any(word in json.dumps(schema) for word in ("$ref", "anyOf", "allOf", "oneOf"))
        for name, argument in schema["properties"].items():
            assert {"type", "description"} <= set(argument), (definition.name, name)


def test_every_request_has_its_operation():
    only_at_a_coordinator = {
        cluster.GetCluster,
        cluster.DrainNode,
        cluster.UndrainNode,
        cluster.ForgetNode,
    }
    # The tests of a node send it each of these.
    for_nodes = {each for each in REQUESTS.values() if each.__module__ == messages.__name__}
    assert set(REQUESTS.values()) - for_nodes == {*handlers.by_request} | only_at_a_coordinator
    # The coordinator passes any other on to the node of its machine.
    unplaced = {each for each in REQUESTS.values() if "machine" not in each.model_fields}
    assert unplaced - for_nodes <= set(coordinator_handlers.by_request)


def test_the_first_tool_is_harmless():
    assert DEFINITIONS[0].name == "list_machines"


def test_the_guest_can_hold_the_largest_input():
    assert jobs.MAX_STDIN_BYTES <= MAX_PENDING_STDIN_BYTES
