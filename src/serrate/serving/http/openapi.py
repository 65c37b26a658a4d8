"""What the server takes and gives for one model, as an OpenAPI document."""

from importlib.metadata import version
from typing import Any

from serrate.data.encoder import Encoder
from serrate.objectives.routes import Route
from serrate.serving.served import ServedModel

_ERRORS = {
    400: "The body is not JSON.",
    408: "The body arrived too slowly.",
    413: "The body, or its number of rows, is past the limit.",
    422: "The request has the wrong shape, or a row has a bad or absent field.",
    503: "The queue is full. Try again.",
}


def document_of(model: ServedModel, max_rows: int) -> dict[str, Any]:
    paths = {
        f"/{route.name}": {"post": _operation(route, model.encoder, max_rows)}
        for route in model.objective.routes
    }
    for name in ("health", "metrics"):
        responses = {"200": {"description": f"The server's {name}."}}
        paths[f"/{name}"] = {"get": {"operationId": f"{name}_{name}_get", "responses": responses}}
    about = {"title": "Serrate", "version": version("serrate")}
    return {"openapi": "3.1.0", "info": about, "paths": paths}


def _operation(route: Route, encoder: Encoder, max_rows: int) -> dict[str, Any]:
    request, reply = route.schemas(encoder, max_rows)
    error = {"error": {"type": "string"}, "row": {"type": "integer"}, "field": {"type": "string"}}
    responses = {"200": _response(f"The {next(iter(reply))}.", reply)}
    responses |= {str(status): _response(text, error) for status, text in _ERRORS.items()}
    body, name = {"required": True, **_content(request)}, f"{route.name}_{route.name}_post"
    return {"operationId": name, "requestBody": body, "responses": responses}


def _response(description: str, fields: dict[str, Any]) -> dict[str, Any]:
    fields = {**fields, "model": {"type": "string"}, "version": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return {"description": description, **_content(schema)}


def _content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
