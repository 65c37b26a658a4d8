"""A few rows are scored by a traced program. The oracle is the model in torch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from serrate import Predictor, SerrateError
from serrate.models.ranking import deepfm
from serrate.models.ranking.spec import MODELS, LabelSpec
from serrate.serving.exporting import export_model
from serrate.serving.stored import StoredModel

LABELS = [LabelSpec("a"), LabelSpec("b", "regression", 3, 2), LabelSpec("c", "poisson", 2, 1)]
DIN = {"target": "item", "history": "history"}


def predictor_of(run, bits=None, table=None, **changes):
    """With every weight drawn, so that none hides a mistake by being 0 or 1."""
    tables = [replace(each, **(table or {})) for each in run.spec.tables]
    spec = replace(run.spec, tables=tables, **changes)
    torch.manual_seed(0)
    model = spec.build()
    for name, tensor in model.state_dict().items():
        if name.endswith("running_mean") or name in dict(model.named_parameters()):
            tensor += 0.05 * torch.randn_like(tensor)
    if table and "dynamic" in table:
        batch = run.encoder.encode([dict.fromkeys(run.encoder.inputs, "i1") | {"price": 1}])
        model(batch.dense_features, batch.sparse_features)
    return Predictor(StoredModel.of(spec, run.encoder, model.state_dict()).with_bits(bits))


def assert_traced_and_right(predictor, rows):
    rows = [*rows[:20], rows[5] | {"history": ["i1", "i2", "i5"] * 30}]
    batch, runner = predictor.encoder.encode(rows), predictor.runner
    expected = runner.spec.infer(runner.module, batch.dense_features, batch.sparse_features)
    expected = torch.cat(expected, 1)
    found = runner.program.run(predictor.encoder.encode_arrays(rows))
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    runner.module = None  # Only the program is left to score.
    for row, outputs in zip(rows, found, strict=True):
        assert_array_equal(predictor.predict([row]).ravel(), outputs[: len(outputs) // 2])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((name, DIN if name == "din" else {}) for name in MODELS),
        ("dcnv2", {"rank": 3, "stacked": True, "batch_norm": True, "dropout": 0.5}),
        ("deepfm", {"pairs_only": ["history"], "layer_sizes": [65, 7]}),
        ("din", DIN | {"attention": False}),
        ("dlrm", {"cross_layers": 2}),
        ("finalmlp", {"gate_size": 5}),
    ],
)
@pytest.mark.parametrize("changes", [{}, {"labels": LABELS, "ordered": ["history"]}])
def test_every_built_in_ranker_has_a_program_that_gives_its_scores(
    run, rows, model, options, changes
):
    assert_traced_and_right(predictor_of(run, model=model, options=options, **changes), rows)


@pytest.mark.parametrize(
    ("bits", "table"),
    [
        *((bits, {}) for bits in (16, 8, 4, 2)),
        (None, {"precision": "bf16", "pooling": "sum"}),
        (None, {"dynamic": {"eviction": "lru"}}),
    ],
)
def test_a_program_reads_every_form_of_table(run, rows, bits, table):
    assert_traced_and_right(predictor_of(run, bits, table), rows)


@pytest.mark.parametrize("only", [["price"], ["user"], ["tags"]])
@pytest.mark.parametrize("name", ["deepfm", "dlrm"])
def test_a_model_may_lack_numbers_or_tables(train, rows, name, only):
    assert_traced_and_right(Predictor.load(train(name, only=only).folder), rows)


@pytest.mark.parametrize("change", [torch.tanh, lambda x: x - x.sum(0) / len(x)])
def test_what_a_trace_cannot_hold_is_scored_by_the_model(run, rows, monkeypatch, change):
    monkeypatch.setattr(deepfm, "join", lambda *parts: change(torch.cat(parts, 1)))
    predictor = Predictor.load(run.folder)
    assert_allclose(predictor.predict(rows[:9]), run.scores(rows[:9]), atol=1e-6)
    assert predictor.runner.program is None


def test_a_bad_batch_gets_the_models_own_error_and_a_nan_stays_one(run, rows):
    predictor = Predictor.load(run.folder)
    batch = predictor.encoder.encode(rows[2:4])
    batch.dense_features[0, 0] = np.nan
    assert np.isnan(predictor.scores(batch)).tolist() == [True, False]
    for bad in (-1, 10**9):
        batch.sparse_features.values()[0] = bad
        with pytest.raises(SerrateError, match=f"holds id {bad}"):
            predictor.scores(batch)
    batch.sparse_features.values()[0], batch.sparse_features.lengths()[-1] = 0, 99
    with pytest.raises(SerrateError, match=r"lengths|offsets"):
        predictor.scores(batch)


def test_a_delta_keeps_the_program_for_any_number_of_threads(days, rows, tmp_path):
    predictor = Predictor.load(days[0].folder)
    export_model(days[1].folder, tmp_path / "delta", since=[days[0].folder])
    predictor.apply(tmp_path / "delta")
    assert predictor.runner.program
    with ThreadPoolExecutor(4) as threads:
        scores = np.concatenate([*threads.map(predictor.predict, ([row] for row in rows))])
    assert_allclose(scores, days[1].scores(rows), atol=1e-6)
