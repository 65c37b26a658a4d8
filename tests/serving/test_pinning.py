"""Damaged folders are refused by name, and files that change in use never change a score."""

import gc
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from serrate import Predictor, SerrateError
from serrate.serving import pinning
from serrate.serving.exporting import export_model
from serrate.serving.pinning import Pinned, checksums_of
from serrate.serving.stored import StoredModel

from .test_exporting import OWN_MODEL


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE", str(tmp_path / "cache"))
    return lambda: list((tmp_path / "cache").glob("models/*"))


@pytest.fixture
def folder(run, tmp_path):
    return shutil.copytree(run.folder / "model", tmp_path / "model")


def spoil(path):
    """Change one byte, and keep JSON and Python such that they still parse."""
    data = bytearray(path.read_bytes())
    is_text = path.suffix in (".json", ".py")
    data[max(map(data.rfind, b"2468")) if is_text else len(data) - 9] ^= 1
    path.write_bytes(data)


def as_released(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"], manifest["seal"]
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("released", [False, True])
def test_a_changed_byte_in_any_file_is_named_and_never_exported(train, released, tmp_path):
    sound = train("own.py:Own", code=OWN_MODEL + "\nUNUSED = 2\n").folder / "model"
    if released:
        as_released(sound)
    Predictor.load(sound, trust_code=True)
    names = os.listdir(sound)
    assert len(names) == 5
    for name in names:
        spoil((copy := shutil.copytree(sound, tmp_path / name.replace(".", "-"))) / name)
        for use in (Predictor.load, lambda run: export_model(run, tmp_path / "out")):
            with pytest.raises(SerrateError, match=f"{copy}.* is damaged") as refusal:
                use(copy)
            assert name in str(refusal.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("bits", [32, 8])
def test_without_checksums_a_lost_page_is_blamed_on_its_own_file(folder, bits, tmp_path):
    export_model(folder, export := tmp_path / "export", bits=bits)
    as_released(export)
    Predictor.load(export)

    def lose_a_page(path):
        save_file(load_file(path) | {"lost": torch.zeros(1024)}, path)

    lose_a_page(weights := export / "weights.safetensors")
    objects, kind = (pytest.raises, SerrateError) if bits == 32 else (pytest.warns, UserWarning)
    with objects(kind, match=f"^{weights} (is|may be) damaged"):
        StoredModel.open(export)
    lose_a_page(encoder := export / "encoder.safetensors")
    with pytest.raises(SerrateError, match=f"^{encoder} is damaged"):
        Predictor.load(export)


def test_a_changed_byte_in_a_delta_is_named(days, tmp_path):
    export_model(days[1].folder, tmp_path / "delta", since=[days[0].folder])
    predictor = Predictor.load(days[0].folder)
    for name in os.listdir(tmp_path / "delta"):
        spoil((copy := shutil.copytree(tmp_path / "delta", tmp_path / name[:4])) / name)
        with pytest.raises(SerrateError, match=f"{copy / name} is damaged"):
            predictor.apply(copy)


def test_checking_can_be_skipped_and_then_nothing_is_copied(folder, copies):
    spoil(folder / "weights.safetensors")
    assert Predictor.load(folder, verify=False).fingerprint and not copies()


def test_checking_and_copying_take_flat_memory(tmp_path):
    (folder := tmp_path / "large").mkdir()
    (folder / "table").write_bytes(bytes(32 << 20))
    tracemalloc.start()
    pinned = Pinned(folder, checksums_of(folder), copy=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (pinned.folder / "table").stat().st_size == 32 << 20 and peak < 4 << 20


CHANGES = {
    "copied over": shutil.copyfile,
    "truncated": lambda _, path: os.truncate(path, 0),
    "replaced": lambda other, path: os.replace(shutil.copy(other, f"{path}.new"), path),
}


@pytest.mark.parametrize("how", CHANGES)
def test_files_that_change_in_use_give_the_old_scores_or_an_error(days, folder, rows, how):
    copied, in_place = Predictor.load(folder), Predictor.load(folder, verify=False)
    for path in list(folder.iterdir()):
        CHANGES[how](days[1].folder / "model" / path.name, path)
    assert_allclose(copied.predict(rows), days[0].scores(rows), atol=1e-6)
    if how == "replaced":
        assert_allclose(in_place.predict(rows), days[0].scores(rows), atol=1e-6)
    else:
        with pytest.raises(SerrateError, match="written over while in use"):
            in_place.predict(rows)


@pytest.mark.parametrize(
    "format", ["onnx", *(pytest.param(name, marks=pytest.mark.slow) for name in ("pt2", "aoti"))]
)
def test_a_graph_is_checked_and_outlives_its_files(train, format, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("serrate.export.onnx.EXTERNAL_BYTES", 0)  # The runtime maps such a file.
    run, rows = train("dlrm", only=["user", "price"]), [{"user": "u1", "price": 0.5}]
    export_model(run.folder, folder := tmp_path / "export", format)
    predictor = Predictor.load(folder, trust_code=True)
    spoil(graph := max(folder.glob("model.*")))
    with pytest.raises(SerrateError, match=f"{graph} is damaged"):
        Predictor.load(folder)
    for path in folder.iterdir():
        os.truncate(path, 0)
    assert predictor.format == format
    assert_allclose(predictor.predict(rows), run.scores(rows), atol=1e-5)
    assert_allclose(predictor.predict([{}], shared=rows[0]), run.scores(rows), atol=1e-5)


def test_processes_share_one_copy_which_goes_with_the_last_even_if_killed(folder, copies):
    script = """
import pathlib, sys
from serrate.serving.pinning import Pinned, checksums_of
pinned = Pinned(folder := pathlib.Path(sys.argv[1]), checksums_of(folder), copy=True)
print(pinned.folder, flush=True), input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, folder], **pipes) as other:
        theirs = Path(other.stdout.readline().strip())
        assert Pinned(folder, checksums_of(folder), copy=True).folder == theirs
        assert copies() == [theirs]
        other.kill()
    predictor = Predictor.load(folder)
    assert len(copies()) == 1 and not theirs.exists()
    del predictor
    gc.collect()
    assert not copies()


@pytest.fixture
def spare(tmp_path, monkeypatch):
    """Where copies go, now that the cache cannot be written."""
    (tmp_path / "cache").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / f"serrate-{os.getuid()}"


def test_with_no_cache_a_model_still_outlives_its_files(run, folder, rows, spare):
    predictor = Predictor.load(folder)
    for path in folder.iterdir():
        os.truncate(path, 0)
    assert_allclose(predictor.predict(rows), run.scores(rows), atol=1e-6)
    del predictor
    gc.collect()
    assert not os.listdir(spare / "models")


def test_with_no_safe_place_for_a_copy_a_model_is_used_in_place(run, folder, rows, spare):
    spare.mkdir()
    spare.chmod(0o777)
    with pytest.warns(UserWarning, match="used in place.*SERRATE_CACHE"):
        assert_allclose(Predictor.load(folder).predict(rows), run.scores(rows), atol=1e-6)
        spoil(folder / "weights.safetensors")
        with pytest.raises(SerrateError, match="damaged"):
            Predictor.load(folder)


def test_equal_arrays_share_one_file_for_as_long_as_either_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE", str(tmp_path))
    monkeypatch.setattr(pinning, "_sharing", True)
    values = torch.randn(1 << 16, 8)
    tensor, array = pinning.shared(values)[1:], pinning.shared(values.numpy())[1:]
    assert torch.equal(tensor, values[1:]) and np.array_equal(array, values[1:])
    other = pinning.shared(values.bfloat16())
    assert torch.equal(other, values.bfloat16()) and len([*tmp_path.rglob("array")]) == 2
    del tensor, other
    assert len([*tmp_path.rglob("array")]) == 1
    del array
    assert not [*tmp_path.rglob("array")]
