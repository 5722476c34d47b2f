import json

from jsonschema import Draft202012Validator

from mcp_server.mcp.tools import INSTRUCTIONS, TOOLS
from sandbox_core.api import REQUESTS, cluster
from sandbox_core.cluster import messages
from sandbox_core.cluster.coordinator.handlers import handlers as front_handlers
from sandbox_core.cluster.node.handlers import handlers as node_handlers
from sandbox_core.daemon.startup import handlers

DEFINITIONS = [tool.definition() for tool in TOOLS.values()]


def test_the_tool_list_fits_every_client():
    wire = [each.model_dump(by_alias=True, exclude_none=True) for each in DEFINITIONS]
    assert len(json.dumps(wire)) < 20_000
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
    only_at_a_front = {
        cluster.GetCluster,
        cluster.DrainNode,
        cluster.UndrainNode,
        cluster.ForgetNode,
    }
    assert (
        set(REQUESTS.values())
        == {*handlers.by_request, *node_handlers.by_request} | only_at_a_front
    )
    # The front passes any other on to the node of its machine.
    unplaced = {each for each in REQUESTS.values() if "machine" not in each.model_fields}
    for_nodes = {each for each in unplaced if each.__module__ == messages.__name__}
    assert unplaced - for_nodes <= set(front_handlers.by_request)
