import copy
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from safetensors.torch import load_file

from serrate import (
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    Predictor,
    SerrateError,
)
from serrate.data.encoder import Encoder
from serrate.data.features.category import Category
from serrate.data.schema import Label, Schema, Vocabulary
from serrate.data.values.keys import Texts
from serrate.models.base import TableSpec
from serrate.models.ranking.spec import LabelSpec, RankerSpec, build_model
from serrate.serving.deltas import apply_delta, write_delta
from serrate.serving.exporting import export_model
from serrate.serving.stored import StoredModel, save_model


@pytest.fixture(scope="module")
def deltas(days, tmp_path_factory):
    first, second = (tmp_path_factory.mktemp("delta") for _ in range(2))
    export_model(days[1].folder, first, since=[days[0].folder])
    export_model(days[2].folder, second, since=[days[1].folder])
    return first, second


def test_replayed_deltas_score_as_each_days_run(days, deltas, rows):
    predictor = Predictor.load(days[0].folder)
    for day, delta in zip(days[1:], deltas, strict=True):
        assert np.abs(predictor.predict(rows) - day.scores(rows)).max() > 1e-3
        predictor.apply(delta)
        assert_allclose(predictor.predict(rows), day.scores(rows), atol=1e-6)
        assert predictor.fingerprint == Predictor.load(day.folder).fingerprint
    assert_allclose(Predictor.load(days[0].folder).predict(rows), days[0].scores(rows), atol=1e-6)


def test_a_delta_holds_only_the_rows_that_changed(days, deltas):
    changes = load_file(deltas[0] / "changes.safetensors")
    users = {key.split("/")[0]: part for key, part in changes.items() if ".user.weight" in key}
    known = days[0].encoder.encode(
        [{**dict.fromkeys(days[0].encoder.inputs), "user": user} for user in ("u0", "u1")]
    )
    assert users["rows"].tolist() == sorted(known.sparse_features["user"].values().tolist())
    assert (len(users["values"]), len(users["tail"])) == (2, 2)
    assert len(changes["tail/encoder/user.text"]) == len("u40u41")
    assert not any("item.text" in key for key in changes)


def test_a_delta_that_is_early_late_or_damaged_changes_nothing(days, deltas, rows, tmp_path):
    predictor = Predictor.load(days[0].folder)
    with pytest.raises(SerrateError, match="deltas that come before it"):
        predictor.apply(deltas[1])
    with pytest.raises(SerrateError, match="is not a delta"):
        predictor.apply(days[1].folder)
    changes = shutil.copytree(deltas[0], tmp_path / "copy") / "changes.safetensors"
    content = changes.read_bytes()
    changes.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(SerrateError, match="checksum"):
        predictor.apply(changes.parent)
    assert_allclose(predictor.predict(rows), days[0].scores(rows), atol=1e-6)
    predictor.apply(deltas[0])
    with pytest.raises(SerrateError, match="has been applied"):
        predictor.apply(deltas[0])
    with pytest.raises(SerrateError, match="is a delta, not a whole model"):
        Predictor.load(deltas[0])


def test_a_chain_of_quantized_deltas_equals_a_full_export(days, rows, tmp_path):
    base, first, second, full = (tmp_path / name for name in "abcd")
    export_model(days[0].folder, base, bits=4)
    export_model(days[1].folder, first, since=[days[0].folder], bits=4)
    export_model(days[2].folder, second, since=[base, first])
    export_model(days[2].folder, full, bits=4)
    predictor = Predictor.load(base)
    predictor.apply(first)
    predictor.apply(second)
    assert_allclose(predictor.predict(rows), Predictor.load(full).predict(rows), atol=1e-6)
    with pytest.raises(SerrateError, match=r"4 bits.*32 bits"):
        Predictor.load(days[0].folder).apply(first)


def test_callers_see_the_old_model_or_the_new_and_never_a_mixture(days, deltas, rows, tmp_path):
    export_model(days[0].folder, tmp_path, since=[days[1].folder])
    predictor, seen, done = Predictor.load(days[0].folder), set(), threading.Event()

    def call():
        while not done.is_set():
            seen.add(tuple(predictor.predict(rows)))

    caller = threading.Thread(target=call)
    caller.start()
    try:
        for delta in [deltas[0], tmp_path] * 10:
            predictor.apply(delta)
    finally:
        done.set()
        caller.join()
    matches = [[np.allclose(s, day.scores(rows), atol=1e-6) for day in days[:2]] for s in seen]
    assert matches and all(sum(match) == 1 for match in matches)


def test_a_dropped_value_becomes_unknown_and_its_row_goes_to_a_new_one(tmp_path):
    def store(name, **values):
        schema = Schema([Category("id", "id")], vocabularies=[Vocabulary("id")])
        schema.labels = [Label("y", "binary")]
        encoder = Encoder(schema, {"id": Texts.of([value.encode() for value in values])})
        spec = RankerSpec("deepfm", [TableSpec("id", 4, 4, ["id"])], 0, [LabelSpec("y")])
        torch.manual_seed(0)
        weights = build_model(spec).state_dict()
        table = next(weight for key, weight in weights.items() if key.endswith(".id.weight"))
        table[2:] = torch.tensor([*values.values()])[:, None]
        save_model(tmp_path / name, spec, encoder, weights)
        return tmp_path / name

    runs = store("base", A=1, B=2), store("changed", A=-1, B=2), store("swapped", A=-1, C=3)
    predictor, rows = Predictor.load(runs[0]), [{"id": value} for value in "ABC?"]
    a, b, c, unknown = predictor.predict(rows)
    assert len({a, b, c}) == 3 and c == pytest.approx(unknown)
    for day in (1, 2):
        export_model(runs[day], tmp_path / str(day), since=[runs[day - 1]])
        predictor.apply(tmp_path / str(day))
    a, b, c, unknown = scores = predictor.predict(rows)
    assert len({a, b, c}) == 3 and b == pytest.approx(unknown)
    assert_allclose(scores, Predictor.load(runs[2]).predict(rows), atol=1e-6)


def test_a_delta_carries_the_ids_that_a_dynamic_table_evicted_and_admitted(run, tmp_path):
    def tables(device):
        config = EmbeddingBagConfig(2, 4, "id", dynamic=DynamicIds())
        return EmbeddingBagCollection([config], device=device)

    def look_up(tables, *ids):
        return tables(KeyedJaggedTensor.from_rows([{"id": id} for id in ids])).values().detach()

    trained, (a, b, c) = tables("cpu"), (5, 5 + 2**32, 2**63 - 1)
    look_up(trained, a, b)
    base = replace(StoredModel.open(run.folder), weights=copy.deepcopy(trained.state_dict()))
    expected = torch.cat([look_up(trained, a), torch.zeros(1, 4), look_up(trained, c)])
    write_delta(base, replace(base, weights=trained.state_dict()), tmp_path / "delta")
    served = tables("meta").eval()
    served.load_state_dict(apply_delta(base, tmp_path / "delta").weights, assign=True)
    assert look_up(served, a, b, c).equal(expected)


def test_a_delta_cannot_change_what_callers_send(train, run, tmp_path):
    with pytest.raises(SerrateError, match="cannot change the columns"):
        export_model(train(only=["user"]).folder, tmp_path / "delta", since=[run.folder])
    assert not list(tmp_path.iterdir())


VALUES = st.lists(st.sampled_from([0.0, 0.0, 0.0, -0.0, 1.0, float("nan")]), max_size=12)


@given(VALUES, VALUES, st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from([1, 8]))
def test_any_tensor_is_rebuilt_bit_for_bit(run, tmp_path_factory, old, new, dtype, width):
    stored, folder = StoredModel.open(run.folder), tmp_path_factory.mktemp("any") / "delta"
    before = {"rows": torch.tensor(old)[:, None].repeat(1, 8), "gone": torch.ones(2)}
    after = {
        "rows": torch.tensor(new, dtype=dtype)[:, None].repeat(1, width),
        "step": torch.tensor(3),
    }
    write_delta(replace(stored, weights=before), replace(stored, weights=after), folder)
    rebuilt = apply_delta(replace(stored, weights=before), folder).weights
    assert repr(sorted(rebuilt.items())) == repr(sorted(after.items()))
