"""`s3://`, against SeaweedFS on loopback."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from serrate.data.scan import Scan
from serrate.data.sources import fingerprint
from serrate.errors import SerrateError

KEY, SECRET = "made-up-key", "made-up-secret"


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The server's file system. Meanwhile, the environment leads `s3://` to it."""
    if not shutil.which("weed"):
        pytest.skip("needs `weed` on the PATH: install seaweedfs from conda-forge")
    folder = tmp_path_factory.mktemp("s3")
    keys = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [keys | {"actions": ["Admin"]}]}))
    flags = [f"{s}.port{end}" for s in ("s3", "master", "volume", "filer") for end in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    line = "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3"
    line += " -s3.ip.bind=127.0.0.1 -s3.config=s3.json -s3.port.iceberg=0 -master.raftHashicorp"
    line += " -master.volumeSizeLimitMB=8 -volume.minFreeSpace=0"
    line += " -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
    line = [*line.split(), *(f"-{flag}={port}" for flag, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_REGION", "us-east-1")
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        server = subprocess.Popen(line, cwd=folder, stdout=log, stderr=log)
        try:
            store = fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True)
            for _ in range(600):
                assert server.poll() is None, (folder / "log").read_text()
                with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.2)
            store.create_dir("shop")
            yield store
        finally:
            server.kill()
            server.wait()
            for flag, port in ports.items():  # It has no option for these.
                Path(f"/tmp/seaweedfs-{flag.split('.')[0]}-grpc-{port}.sock").unlink(
                    missing_ok=True
                )


def put(store, path, content):
    with store.open_output_stream(path, compression=None) as file:
        file.write(content)


def test_files_folders_and_globs_are_read_as_from_disk(store, log, as_csv, save, fit, contents):
    pq.write_table(pa.Table.from_pylist(log[:50]), parquet := pa.BufferOutputStream())
    files = {
        "shop=a%20b/day 2.parquet": parquet.getvalue().to_pybytes(),
        "shop=a%20b/day 10.csv.gz": gzip.compress(as_csv(log[50:100]).encode()),
        "shop=c/1.csv": as_csv(log[100:150]).encode(),
        "shop=c/2.jsonl": "\n".join(map(json.dumps, log[150:])).encode(),
        "shop=c/3.csv": b"",
        "_SUCCESS": b"",
    }
    for name, content in files.items():
        put(store, f"shop/log/{name}", content)
        folder = save(content, f"log/{name}").parent
    for end in ("", "/shop=?/*", "/**/*.csv*", "/shop=c/1.csv", "/shop=a%20b/"):
        there, here = f"s3://shop/log{end}", f"{folder}{end}"
        assert fingerprint(there) == fingerprint(here), end
        remote, local = (fit(source, label="clicked") for source in (there, here))
        assert contents(remote.train) == contents(local.train), end
    whole = fit("s3://shop/log", label="clicked")
    assert whole.reused and len(whole.train) == len(log) and "shop" in whole.encoder.inputs
    scan = Scan(whole.encoder, "s3://shop/log")
    assert sum(len(arrays.dense) for arrays, _, _ in scan.arrays()) == len(log)
    assert "s3://shop/log/_SUCCESS" in " ".join(scan.notes)


def test_an_object_that_is_replaced_at_once_is_read_again(store, fit, contents):
    for labels in ([0, 1, 1, 1], [1, 0, 1, 1]):
        put(store, "shop/day.csv", "x,y\na,{}\na,{}\nb,{}\nb,{}\n".format(*labels).encode())
        assert contents(fit("s3://shop/day.csv", label="y").train)[4] == [[y] for y in labels]


def test_a_wrong_path_or_key_is_named_and_no_secret_is(store, fit):
    for uri in ("s3://shop/absent.csv", "s3://shop/absent/*.csv", "s3://no-such-bucket/log"):
        with pytest.raises(SerrateError, match="There is no file s3://"):
            fit(uri, label="y")
    uri = f"s3://{KEY}:mistyped@shop/day.csv?endpoint_override={os.environ['AWS_ENDPOINT_URL']}"
    with pytest.raises(SerrateError, match=r"^s3://shop/day\.csv cannot be read") as error:
        fit(uri, label="y")
    assert "mistyped" not in str(error.value)
