"""Input schemas in the plain form that every client passes on whole."""

import inspect
from typing import Any

from pydantic import BaseModel


def description_of(model: type[BaseModel]) -> str:
    paragraphs = inspect.cleandoc(model.__doc__ or "").split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def flat_schema(model: type[BaseModel]) -> dict[str, Any]:
    """No `$ref`, `anyOf` or titles. An optional argument is one that can be left out."""
    schema = model.model_json_schema()
    return {
        "type": "object",
        "properties": {name: _flatten(each) for name, each in schema["properties"].items()},
        "required": schema.get("required", []),
        "additionalProperties": False,
    }


def _flatten(field: dict[str, Any]) -> dict[str, Any]:
    flat = {key: value for key, value in field.items() if key not in ("anyOf", "title", "default")}
    if "anyOf" in field:
        (only,) = (option for option in field["anyOf"] if option != {"type": "null"})
        return {**only, **flat}
    return flat
