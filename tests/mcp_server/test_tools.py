import json

from jsonschema import Draft202012Validator

from mcp_server.tools import INSTRUCTIONS, TOOLS
from sandbox_core.api import REQUESTS
from sandbox_core.operations import OPERATIONS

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
    assert set(REQUESTS.values()) == set(OPERATIONS)
