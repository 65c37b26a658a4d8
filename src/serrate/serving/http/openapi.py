"""What `POST /predict` takes and gives for one model, as an OpenAPI operation."""

from typing import Any

from serrate.data.encoder import Encoder

_SCALAR = ["string", "number", "boolean", "null"]
_ROLES: dict[str, dict[str, Any]] = {
    "categorical": {"type": _SCALAR, "description": "A category. Unseen ones are scored too."},
    "numeric": {"type": _SCALAR, "description": "A number, or its text."},
    "timestamp": {"type": ["string", "number", "null"], "description": "A time, as in training."},
    "list": {
        "type": ["array", *_SCALAR],
        "items": {"type": _SCALAR},
        "description": "A list, or its items as delimited text.",
    },
}
_ERRORS = {
    400: "The body is not JSON.",
    408: "The body arrived too slowly.",
    413: "The body, or its number of rows, is past the limit.",
    422: "The request has the wrong shape, or a row has a bad or absent field.",
    503: "The queue is full. Try again.",
}


def predict_operation(encoder: Encoder, max_rows: int) -> dict[str, Any]:
    fields = {name: _ROLES[role] for name, role in encoder.inputs.items()}
    record = {"type": "object", "properties": fields}
    request = {
        "type": "object",
        "required": ["rows"],
        "additionalProperties": False,
        "description": "Give every field, in each row or once in `shared`. Null means missing.",
        "properties": {
            "rows": {"type": "array", "items": record, "maxItems": max_rows},
            "shared": record,
        },
    }
    labels = [label.name for label in encoder.labels]
    score: dict[str, Any] = {"type": "number"}
    if len(labels) > 1:
        score = {"type": "array", "items": score, "minItems": len(labels), "maxItems": len(labels)}
    scores = {"type": "array", "items": score, "description": f"For each row: {', '.join(labels)}."}
    error = {"error": {"type": "string"}, "row": {"type": "integer"}, "field": {"type": "string"}}
    responses = {"200": _response("The scores.", {"scores": scores})}
    responses |= {str(status): _response(text, error) for status, text in _ERRORS.items()}
    return {"requestBody": {"required": True, **_content(request)}, "responses": responses}


def _response(description: str, fields: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return {"description": description, **_content(schema)}


def _content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
