import json
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from serrate.workflow import train
from serrate.workflow.report.charts import Line, chart


class Page(HTMLParser):
    """What a browser would make of the text: its elements, and the text in each."""

    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_shows_the_results_the_plots_the_features_and_the_time(run):
    page = Page((run / "report.html").read_text())
    results = json.loads((run / "metrics.json").read_text())["results"]
    plots = [attributes["aria-label"] for tag, attributes in page.elements if tag == "svg"]
    curves, slices = ["loss", "auc", "ROC", "Calibration"], ["auc", "calibration"]
    reasons = ["Importance", "Why one row is high", "Why one is middling", "Why one is low"]
    assert [title.split(":")[0] for title in plots] == curves + slices + reasons
    assert {"users: known", "device: phone", "all: rows"} <= set(page.texts)
    assert f"all: rows: {results['valid']['auc']:.4g}" in page.texts
    assert f"{results['test']['log_loss']:.4f}" in page.texts
    device = page.texts.index("device", page.texts.index("Features"))
    assert page.texts[device : device + 5] == ["device", "categorical", "5", "0.0%", "0.0%"]
    assert {"training", "encoding", "checkpoints"} <= set(page.texts)


def test_names_and_values_stay_text_and_nothing_is_fetched(clicks, quick, tmp_path):
    name, label, value = "<img src=x>", "</svg><script>a & b", '"><b>yes'
    data = clicks.rename_columns({"device": name})
    data = data.append_column(label, pc.if_else(pc.equal(data["clicked"], 1), value, "no"))
    settings = {"data": {"label": [label, "clicked"]}, "features": {label: {"positive": value}}}
    train(data, tmp_path / "<i>run", recipe=quick(**settings))
    page = Page((tmp_path / "<i>run" / "report.html").read_text())
    assert {name, label, "<i>run"} <= set(page.texts)
    assert any(value in text for text in page.texts)
    assert not {tag for tag, _ in page.elements} & {"img", "script", "b", "link"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)


def test_a_regression_has_its_own_curve_and_no_roc(clicks, quick, tmp_path):
    data = clicks.append_column("spend", pa.array(range(len(clicks))))
    train(data, tmp_path, recipe=quick(data={"label": "spend"}))
    page = Page((tmp_path / "report.html").read_text())
    titles = [each["aria-label"] for tag, each in page.elements if tag == "svg"]
    assert titles[:4] == ["loss", "rmse", "rmse: spend", "Importance"]


@pytest.mark.parametrize("y", [[0.0], [5.0, 5.0], [1e-12, 2e-12], [-3e20, 1e20], [1, float("nan")]])
def test_any_values_are_drawn_inside_the_chart(y):
    page = Page(chart("title", "step", [Line("line", range(len(y)), y)]))
    (points,) = (each["points"] for tag, each in page.elements if tag == "polyline")
    for x, y in (map(float, point.split(",")) for point in points.split()):
        assert 0 <= x <= 340 and 0 <= y <= 260
