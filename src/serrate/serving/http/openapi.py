"""What a route takes and gives for one model, as an OpenAPI operation."""

from typing import Any

from serrate.data.encoder import Encoder
from serrate.objectives.routes import Route

_ERRORS = {
    400: "The body is not JSON.",
    408: "The body arrived too slowly.",
    413: "The body, or its number of rows, is past the limit.",
    422: "The request has the wrong shape, or a row has a bad or absent field.",
    503: "The queue is full. Try again.",
}


def operation_of(route: Route, encoder: Encoder, max_rows: int) -> dict[str, Any]:
    request, reply = route.schemas(encoder, max_rows)
    error = {"error": {"type": "string"}, "row": {"type": "integer"}, "field": {"type": "string"}}
    responses = {"200": _response(f"The {next(iter(reply))}.", reply)}
    responses |= {str(status): _response(text, error) for status, text in _ERRORS.items()}
    return {"requestBody": {"required": True, **_content(request)}, "responses": responses}


def _response(description: str, fields: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return {"description": description, **_content(schema)}


def _content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
