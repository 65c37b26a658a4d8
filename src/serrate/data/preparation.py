"""From raw data to an encoder and encoded datasets, through a cache that later runs reuse."""

import hashlib
import json
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from serrate.data.cache.dataset import Dataset, DatasetWriter, Layout
from serrate.data.cache.fitting import fit_encoder
from serrate.data.cache.holdout import Holdout
from serrate.data.cache.staging import Stage
from serrate.data.encoder import Encoder
from serrate.data.events.planning import plan_events
from serrate.data.events.reading import joined
from serrate.data.leaks import find_leaks
from serrate.data.settings import DataSettings, FeatureSettings
from serrate.data.sources import align_headerless, expand, find_jobs, open_sources
from serrate.data.sources.digests import stamp_of
from serrate.data.summary import (
    Summary,
    describe_columns,
    describe_files,
    find_rare_labels,
    unknown_rates,
)
from serrate.data.survey import check_roles, checking_roles, with_true_roles
from serrate.errors import SerrateError
from serrate.storage import atomic, cache_home, read_record, write_record

_VERSION = 1
_KEPT_SECONDS = 7 * 86400
_DESCRIBED_ROWS = 10_000


@dataclass(frozen=True)
class Prepared:
    encoder: Encoder
    train: Dataset
    valid: Dataset | None  # None if no rows are held out.
    summary: Summary
    folder: Path
    reused: bool = True

    @classmethod
    def open(cls, folder: Path) -> "Prepared":
        record = read_record(folder / "dataset.json", "dataset", _VERSION)
        encoder, summary = Encoder.load(folder), Summary.from_json(record["summary"])
        if any((folder / name).stat().st_size != size for name, size in record["sizes"].items()):
            raise SerrateError(f"The encoded data in {folder} is cut short. Run the command again.")
        train, valid = _datasets(folder, Layout(**record["layout"]), encoder)
        return cls(encoder, train, valid or None, summary, folder)


def prepare(
    train: Any,
    valid: Any = None,
    *,
    data: DataSettings,
    features: Mapping[str, FeatureSettings] | None = None,
    seed: int = 0,
    base: Encoder | None = None,
    cache: Path | None = None,
    users: Any = None,
    items: Any = None,
) -> Prepared:
    """Fit an encoder to `train`, and encode both sets: paths, folders, globs or frames.

    With no `valid`, rows are held out as `data` says. With `base`, its features are kept, and its
    vocabularies gain the new values. Memory grows with the distinct values, not with the rows,
    but for histories. The side tables `users` and `items` stand in for those that `data` names.
    """
    home, features = cache or cache_home(), features or {}
    training = expand(train)
    no_valid = valid is None or (isinstance(valid, list | tuple) and not valid)
    validation = [] if no_valid else expand(valid)
    tables = side_tables(data, users, items)
    data = data.model_copy(update={"split_by": data.split_by or data.time})
    key = _key(
        {side: list(map(stamp_of, files)) for side, files in tables.items()},
        [list(map(stamp_of, training)), list(map(stamp_of, validation))],
        base and _digest_encoder(base),
        [data.model_dump(), {name: settings.model_dump() for name, settings in features.items()}],
        None if validation or data.split_by else seed,
    )
    folder = home / "data" / key
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            with suppress(OSError, ValueError):  # Absent or damaged: it is made again.
                prepared = Prepared.open(folder)
                folder.touch()
                return prepared
            _tidy(folder)

            def build(features: Mapping[str, FeatureSettings]) -> None:
                with atomic(folder) as draft:
                    draft.mkdir()
                    _build(draft, training, validation, tables, data, features, seed, base)

            with_true_roles(build, features)
    except OSError as error:
        raise SerrateError(
            f"The encoded data cannot be written to {home} ({error}). Make room there, or set"
            " SERRATE_CACHE to another folder."
        ) from error
    return replace(Prepared.open(folder), reused=False)


def side_tables(data: DataSettings, users: Any, items: Any) -> dict[str, Any]:
    given = {"users": (users, data.users), "items": (items, data.items)}
    return {
        side: expand(named if own is None else own)
        for side, (own, named) in given.items()
        if named or own is not None
    }


def _build(
    folder: Path,
    training: list[Any],
    validation: list[Any],
    tables: Mapping[str, Any],
    data: DataSettings,
    features: Mapping[str, FeatureSettings],
    seed: int,
    base: Encoder | None,
) -> None:
    train = open_sources(training, data, data.label)
    valid = open_sources(validation, data, data.label) if validation else []
    schema, plan, context = plan_events(train, valid, tables, data, features, base)
    align_headerless([*train, *valid], schema.headerless_width, [y.name for y in schema.labels])
    train, valid = joined(train, context, data), joined(valid, context, data)
    holdout = Holdout(0 if valid else data.holdout, seed)
    if holdout.share and data.split_by:
        holdout = Holdout.latest(train, schema, data)
    find_jobs(valid, schema.targets())  # A mistake here should not wait for the training rows.

    writer = DatasetWriter(folder, schema)
    stage = Stage(schema, plan, base.vocabularies if base else {}, writer)
    with checking_roles(plan):
        stage.read(train, data, holdout)
    check_roles(schema, plan, stage.tallies, stage.skipped)
    if not stage.rows:
        reasons = stage.skipped.notes()
        raise SerrateError(" ".join([f"{train[0].name} has no rows to train on.", *reasons]))
    if valid and not stage.read(valid, data, None):
        raise SerrateError(f"{valid[0].name} has no rows. Check the step that wrote it.")
    encoder = fit_encoder(plan, stage, extending=base is not None)
    if context:
        context = context.keeping([*encoder.inputs, *schema.targets()])
        encoder = Encoder(encoder.schema, encoder.vocabularies, context)

    trained, held = _datasets(folder, writer.layout, encoder)
    sample, targets = trained.sample(_DESCRIBED_ROWS)
    encoder.schema.unknown_rates = unknown_rates(encoder, sample)
    encoder.save(folder)
    warnings = [*find_leaks(encoder, sample, targets), *find_rare_labels(encoder, len(held))]
    summary = Summary(
        describe_files([*train, *valid]),
        len(trained),
        len(held),
        describe_columns(plan, encoder, sample, held.sample(_DESCRIBED_ROWS)[0] if held else None),
        [*stage.skipped.notes(), *plan.notes, *warnings],
    )
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    record = {"summary": asdict(summary), "layout": asdict(writer.layout), "sizes": sizes}
    write_record(folder / "dataset.json", "dataset", _VERSION, record)


def _datasets(folder: Path, layout: Layout, encoder: Encoder) -> tuple[Dataset, Dataset]:
    return Dataset(folder, "train", layout, encoder), Dataset(folder, "valid", layout, encoder)


def _key(*facts: object) -> str:
    """The name of a cache entry. It covers this package's code, so an upgrade never meets rows that
    an older release encoded differently."""
    digest = hashlib.sha256(json.dumps(facts).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def _digest_encoder(encoder: Encoder) -> str:
    record, arrays = encoder.state()
    digest = hashlib.sha256(json.dumps(record).encode())
    for array in arrays.values():
        digest.update(array.data)
    return digest.hexdigest()


def _tidy(entry: Path) -> None:
    """Remove a damaged entry, what killed processes left, and entries not used for a week."""
    for path in entry.parent.iterdir():
        key = path.name.rpartition("-")[2]
        if not path.is_dir() or len(key) != len(entry.name):
            continue
        with suppress(Timeout, FileNotFoundError):
            if key == entry.name:
                shutil.rmtree(path)
            elif path.name != key or time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                with FileLock(path.with_name(f"{key}.lock"), timeout=0):  # Held while it is built.
                    shutil.rmtree(path)
