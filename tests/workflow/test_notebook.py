import gc
import html
import os
import re
import tempfile
from pathlib import Path

import pytest

import serrate
from serrate import Predictor, Recommender, SerrateError
from serrate.workflow import evaluate


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_a_frame_gives_the_commands_model_which_is_shown_saved_and_continued(
    run, clicks, tmp_path, temporary
):
    pytest.importorskip("pandas")
    frame = clicks[:3000].to_pandas()
    model = serrate.fit(frame, label="clicked", epochs=2, batch_size=256)
    assert isinstance(model, Predictor)
    assert (model.predict(frame) == Predictor.load(run).predict(frame)).all()
    assert evaluate(model, clicks[3000:]) == evaluate(run, clicks[3000:])
    later = serrate.fit(clicks[3000:], start_from=model, epochs=1)
    assert later.results["moved"] == {}

    model.save(saved := tmp_path / "saved")
    shown = re.fullmatch(r'<iframe sandbox [^>]* srcdoc="([^"]*)"></iframe>', model._repr_html_())
    assert html.unescape(shown[1]) == (saved / "report.html").read_text(encoding="utf-8")
    with pytest.raises(SerrateError, match="already exists"):
        model.save(saved)
    folder = Path(model)
    del model
    gc.collect()
    assert not folder.exists() and os.path.exists(later)
    assert (Predictor.load(saved).predict(frame) == Predictor.load(run).predict(frame)).all()


def test_with_no_label_a_polars_frame_gives_a_recommender(clicks):
    frame = pytest.importorskip("polars").from_arrow(clicks[:1500])
    model = serrate.fit(frame, user="user_id", item="item_id", epochs=1)
    assert isinstance(model, Recommender) and "popularity" in model._repr_html_()
    assert set(model.recommend(user=1, k=5)["items"]) < set(frame["item_id"])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"label": "clickd"}, "clicked"), ({"label": "clicked", "ignor": "price"}, "'ignore'")],
)
def test_a_mistake_is_named_and_leaves_no_folder(clicks, temporary, options, message):
    with pytest.raises(SerrateError, match=message):
        serrate.fit(clicks, **options)
    assert not list(temporary.iterdir())


@pytest.mark.slow
def test_a_real_kernel_gets_one_line_of_progress_and_the_report(tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    cell = """
import serrate
from serrate.workflow.click_log import generate_clicks
serrate.fit(generate_clicks(4000)[0].to_pandas(), label="clicked", epochs=3)
"""
    (kernel, client), messages = manager.start_new_kernel(startup_timeout=300), []
    try:
        client.execute_interactive(cell, output_hook=messages.append, timeout=600)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    streams = [each["content"] for each in messages if each["msg_type"] == "stream"]
    assert [each["text"] for each in streams if each["name"] != "stdout"] == []
    text = "".join(each["text"] for each in streams)
    lines = [line.split("\r") for line in text.split("\n")]
    (drawn,) = (line for line in lines if re.search(r"epoch \d/3 .* valid", line[-1]))
    assert len(drawn) > 6 and "\x1b" not in text
    assert drawn[-1].startswith("epoch 3/3") and len(drawn[-1]) >= len(drawn[-2].rstrip())
    (result,) = (each["content"] for each in messages if each["msg_type"] == "execute_result")
    assert "Calibration" in result["data"]["text/html"]
