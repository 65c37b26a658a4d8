"""Scores JSON records with an ONNX export, by the rules in docs/export.md and nothing else.

python onnx_alone.py EXPORT < records.json
"""

import json
import math
import re
import sys
import unicodedata
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime

BLANKS, WORD = " \t\r\n\u00a0", 2**64

folder = Path(sys.argv[1])
schema = json.loads((folder / "encoder.json").read_bytes())
graph = json.loads((folder / "manifest.json").read_bytes())["graph"]
stored = (folder / "encoder.safetensors").read_bytes()
start = 8 + int.from_bytes(stored[:8], "little")


def tensor(name):
    first, end = json.loads(stored[8:start])[name]["data_offsets"]
    return stored[start + first : start + end]


def mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB % WORD
    return word ^ word >> 31


def respelled(text):
    marks = str.maketrans("\u00a0\u202f\u2018\u2019\u201c\u201d\u2013\u2014", "  ''\"\"--")
    text = unicodedata.normalize("NFC", text.translate(marks)).strip(BLANKS)
    whole = re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]{2}", text) and float(text).is_integer()
    return str(int(float(text))) if whole else text


def category(table, value):
    text = "" if value is None else str(value).strip(BLANKS)
    text = respelled(text) if schema.get("respelled") else text
    text = re.sub(r"^(-?[0-9]+)(\.0+|,0)$", r"\1", text)
    text = (text.lower() if text.lower() in ("true", "false") else text).encode()
    if not text:
        return 1
    if size := next(each["hash"] for each in schema["vocabularies"] if each["table"] == table):
        word = 0xCBF29CE484222325
        for byte in text:
            word = (word ^ byte) * 0x100000001B3 % WORD
        return 2 + max(mix(word), 1) % size
    bounds = pairwise(np.frombuffer(tensor(f"{table}.offsets"), "<i8"))
    values = [tensor(f"{table}.text")[first:end] for first, end in bounds]
    return 2 + values.index(text) if text in values else 0


def number(feature, value):
    if value is not None and feature["part"]:
        at = datetime.fromisoformat(value).replace(tzinfo=UTC)
        parts = {"hour": at.hour, "weekday": at.weekday(), "day": at.day, "month": at.month}
        value = parts.get(feature["part"], at.timestamp() / 86400)
    return None if value is None else float(np.float32(value))


def scaled(feature, x):
    if x is not None and feature["scaling"] == "log":
        x = math.copysign(math.log1p(abs(x)), x)
    if x is None or not feature["knots"]:
        return x or 0
    return np.interp(x, feature["knots"], feature["levels"])


def encode(record):
    ids = {f["name"]: category(f["table"], record[f["name"]]) for f in schema["categories"]}
    dense, lists = {}, {}
    for feature in schema["numbers"]:
        x = number(feature, record[feature["column"]])
        ids[feature["name"]] = 1 if x is None else 2 + sum(e <= x for e in feature["edges"])
        dense[feature["name"]] = scaled(feature, x)
    for cross in schema["crosses"]:
        key = 0
        for name in cross["features"]:
            key = mix((key + ids[name] + 1) % WORD)
        ids[cross["name"]] = 2 + key % cross["hash"]
    for feature in schema["lists"]:
        name, mark = feature["name"], feature["weight_separator"]
        items = [[*item.rsplit(mark, 1), 1] if mark else [item, 1] for item in record[name] or []]
        items = [item for item in items if item[0].strip(BLANKS)][-(feature["max_length"] or 0) :]
        lists[f"{name}.ids"] = [category(feature["table"], item[0]) for item in items]
        lists[f"{name}.weights"] = [float(item[1]) for item in items]
        lists[f"{name}.lengths"] = [len(items)]
    return {"dense": dense, "ids": ids, **lists}


rows, inputs = list(map(encode, json.load(sys.stdin))), {}
for name, described in graph["inputs"].items():
    if "features" in described:
        values = np.array([[row[name][key] for key in described["features"]] for row in rows])
        values = values.T if name == "ids" else values
    else:
        values = [value for row in rows for value in row[name]]
    inputs[name] = np.ascontiguousarray(values, described["type"])
(scores,) = onnxruntime.InferenceSession(folder / graph["file"]).run(["scores"], inputs)
assert not {"torch", "serrate"} & set(sys.modules)
print(scores[:, 0].tolist())
