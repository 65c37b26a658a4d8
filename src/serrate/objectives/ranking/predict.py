"""What a ranker answers: a score for each record, in Python and at `POST /predict`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder
from serrate.data.features.feature import JSON_SCALAR
from serrate.objectives.ranking.sharing import encode_shared
from serrate.objectives.routes import CHUNK_ROWS, Record, Refusal, Route, Runner, Schema
from serrate.objectives.unknown import TALLY
from serrate.sparse import Batch

Scores = NDArray[np.float32]


def scores_of(model: Runner, rows: Arrays | Batch) -> Scores:
    """`[B]`, or `[B, K]` for K labels."""
    scores = model.answers(rows)[0]
    return scores[:, 0] if scores.shape[1] == 1 else scores


def _counted(model: Runner, rows: Arrays | Batch) -> Scores:
    if (tally := TALLY.get()) is not None:
        tally += model.unknown(rows)
    return scores_of(model, rows)


class Predict(Route):
    name = "predict"

    def parse(self, request: Any, max_rows: int) -> tuple[list[Record], Record | None]:
        match request:
            case {"rows": list(rows), **rest} if rest.keys() <= {"shared"}:
                shared = rest.get("shared")
            case _:
                raise Refusal(422, 'the body must be {"rows": [...]}, and may have "shared" too.')
        if len(rows) > max_rows:
            raise Refusal(413, f"{len(rows)} rows are over the limit of {max_rows}. Send fewer.")
        if not isinstance(shared, dict | None):
            raise Refusal(422, '"shared" must be an object of the fields that all rows share.')
        for number, row in enumerate(rows):
            if not isinstance(row, dict):
                raise Refusal(422, f"row {number} must be an object of fields.", row=number)
        return rows, shared or None

    def answer(self, model: Runner, rows: Any, shared: Record | None) -> Scores:
        if shared:
            batches = encode_shared(model.encoder, rows, shared)
            return np.concatenate([_counted(model, batch) for batch in batches])
        return _counted(model, model.encoder.encode_arrays(rows))

    def reply(self, results: Scores) -> dict[str, Any]:
        if not np.isfinite(results).all():  # JSON could not hold it.
            row = int(np.nonzero(~np.isfinite(results))[0][0])
            raise Refusal(422, f"row {row} has no finite score. Look for a huge number.", row=row)
        return {"scores": results.tolist()}

    def schemas(self, encoder: Encoder, max_rows: int) -> tuple[Schema, dict[str, Schema]]:
        fields = {name: f.json_schema for f in encoder.schema.features for name in f.inputs()}
        fields = {name: fields.get(name, JSON_SCALAR) for name in encoder.inputs}
        supplied = encoder.context.supplied if encoder.context else ()
        for name in fields.keys() & supplied:
            told = fields[name].get("description", "")
            fields[name] = {**fields[name], "description": f"May be left out. {told}".strip()}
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
        score: Schema = {"type": "number"}
        if (count := len(labels)) > 1:
            score = {"type": "array", "items": score, "minItems": count, "maxItems": count}
        meaning = f"For each row: {', '.join(labels)}."
        return request, {"scores": {"type": "array", "items": score, "description": meaning}}

    def warm_up(self, model: Runner) -> None:
        model.answers(model.encoder.encode_arrays([dict.fromkeys(model.encoder.inputs)]))
        # A narrow layer reaches its kernels only in the largest batches.
        self.answer(model, [{}] * CHUNK_ROWS, dict.fromkeys(model.encoder.inputs))


PREDICT = Predict()
