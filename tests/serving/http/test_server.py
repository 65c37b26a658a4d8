import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse

import httpx
import pytest
from numpy.testing import assert_allclose

from serrate import Predictor, SerrateError
from serrate.serving.exporting import export_model
from serrate.serving.http import server
from tests.serving.http.running import metric, serving, wait_for

BODY, ROWS, QUEUE = 20_000, 70, 12


@pytest.fixture(scope="module")
def client(run):
    limits = "--max-body", BODY, "--max-rows", ROWS, "--max-queue", QUEUE
    with serving(run.folder, *limits) as (_, client):
        yield client


@contextmanager
def half_sent(client, rows):
    """A request that lacks its last byte, as a function that sends it and gives the answer."""
    body = json.dumps({"rows": rows}).encode()
    head = b"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=300) as connection:
        connection.sendall(head + body[:-1])

        def finish():
            connection.sendall(body[-1:])
            response = HTTPResponse(connection)
            response.begin()
            return json.load(response)

        yield finish


def test_the_server_listens_on_loopback_and_gives_the_trained_scores(client, run, rows):
    assert client.base_url.host == "127.0.0.1"
    answer = client.post("/predict", json={"rows": rows}).json()
    name = Predictor.load(run.folder).fingerprint
    assert_allclose(answer["scores"], run.scores(rows), atol=1e-6)
    assert client.post("/predict", json={"rows": []}).json() == {"scores": [], "model": name}
    shared = {key: value for key, value in rows[5].items() if key != "item"}
    answer = client.post("/predict", json={"rows": [{"item": "i2"}], "shared": shared}).json()
    assert_allclose(answer["scores"], run.scores([rows[5] | {"item": "i2"}]), atol=1e-6)


def test_bad_requests_are_told_their_row_and_field_and_harm_no_others(client, run, rows):
    def post(number):
        spoiled = {"price": "dear"} if number % 3 == 0 else {}
        return client.post("/predict", json={"rows": [rows[number], rows[0] | spoiled]})

    with ThreadPoolExecutor(8) as threads:
        for number, response in enumerate(threads.map(post, range(60))):
            if number % 3:
                expected = run.scores([rows[number], rows[0]])
                assert_allclose(response.json()["scores"], expected, atol=1e-6)
            else:
                assert response.status_code == 422
                assert response.json().items() >= {"row": 1, "field": "price"}.items()


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not JSON"),
        (b"\xff\xfe{", 400, "not JSON"),
        (b"[" * (BODY - 1), 400, "not JSON"),
        (b"[]", 422, "rows"),
        (b'{"rows": {}}', 422, "rows"),
        (b'{"rows": [], "share": {}}', 422, "shared"),
        (b'{"rows": [], "shared": 1}', 422, "shared"),
        (b'{"rows": [{}, 3]}', 422, "row 1"),
        (b'{"rows": [{"user": "u1"}]}', 422, "row 0, field 'item'"),
        (json.dumps({"rows": [{}] * (ROWS + 1)}).encode(), 413, f"limit of {ROWS}"),
        (b" " * (BODY + 1), 413, f"limit of {BODY}"),
        ([b" " * BODY, b" "], 413, f"limit of {BODY}"),  # in chunks, with no stated length
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_or_oversized_request_is_refused(client, body, status, message):
    response = client.post("/predict", content=body)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_a_full_queue_gives_503_until_it_drains(client, rows):
    with ExitStack() as stack:
        for _ in range(QUEUE):
            stack.enter_context(half_sent(client, rows[:1]))
        wait_for(lambda: metric(client, "serrate_queue_requests") == QUEUE)
        refused = client.post("/predict", json={"rows": rows[:1]})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert client.get("/health").json()["status"] == "ok"
    wait_for(lambda: metric(client, "serrate_queue_requests") == 0)
    assert client.post("/predict", json={"rows": rows[:1]}).status_code == 200


def test_metrics_count_requests_and_rows(client, rows):
    names = 'serrate_requests_total{status="200"}', "serrate_batch_rows_sum"
    before = [metric(client, name) for name in names]
    client.post("/predict", json={"rows": rows[:5]})
    assert [metric(client, name) for name in names] == [before[0] + 1, before[1] + 5]


def test_the_schema_has_this_models_fields_and_limits(client):
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    rows = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]["rows"]
    assert set(rows["items"]["properties"]) == {"user", "item", "history", "tags", "price"}
    assert "array" in rows["items"]["properties"]["history"]["type"]
    assert rows["maxItems"] == ROWS
    assert {"200", "413", "422", "503"} <= set(operation["responses"])


def test_a_port_in_use_is_named(client, run):
    with pytest.raises(SerrateError, match=f"port {client.base_url.port}.*--port"):
        server.serve(Predictor.load(run.folder), "127.0.0.1", client.base_url.port, None)


def test_a_running_server_takes_deltas_in_order_and_stops_cleanly(days, rows, tmp_path):
    export_model(days[1].folder, tmp_path / "first", since=[days[0].folder])
    (watched := tmp_path / "watched").mkdir()
    with serving(days[0].folder, "--deltas", watched) as (process, client):
        export_model(days[2].folder, watched / "a", since=[days[1].folder])
        wait_for(lambda: client.get("/health").json()["deltas_refused"])
        scores = client.post("/predict", json={"rows": rows}).json()["scores"]
        assert_allclose(scores, days[0].scores(rows), atol=1e-6)

        shutil.copytree(tmp_path / "first", watched / "b")
        expected = {"model": Predictor.load(days[2].folder).fingerprint, "deltas_refused": {}}
        wait_for(lambda: client.get("/health").json().items() >= expected.items())

        with half_sent(client, rows) as finish:
            wait_for(lambda: metric(client, "serrate_queue_requests") == 1)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.TransportError):
                wait_for(lambda: not client.get("/health"))
            assert_allclose(finish()["scores"], days[2].scores(rows), atol=1e-6)
        assert process.wait(300) == 0


def test_a_server_keeps_its_scores_while_its_files_are_written_over(days, rows, tmp_path):
    folder = shutil.copytree(days[0].folder / "model", tmp_path / "model")
    with serving(folder) as (_, client):
        shutil.copytree(days[1].folder / "model", folder, dirs_exist_ok=True)
        for _ in range(2):
            scores = client.post("/predict", json={"rows": rows}).json()["scores"]
            assert_allclose(scores, days[0].scores(rows), atol=1e-6)
            (folder / "weights.safetensors").write_bytes(b"")
