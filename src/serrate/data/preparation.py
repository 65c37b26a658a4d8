"""From raw data to an encoder and encoded datasets, through a cache that later runs reuse."""

import hashlib
import json
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from serrate.checkpoint.files import read_tensors, write_tensors
from serrate.data.cache.dataset import Dataset, Layout, Whole
from serrate.data.cache.fitting import fit_encoder
from serrate.data.cache.holdout import Holdout
from serrate.data.cache.staging import Pass, Stage
from serrate.data.encoder import Encoder
from serrate.data.events.context import Context
from serrate.data.events.planning import plan_events, with_context
from serrate.data.events.reading import joined
from serrate.data.features.plan import Plan
from serrate.data.leaks import find_leaks
from serrate.data.settings import DataSettings, FeatureSettings
from serrate.data.sources import align_headerless, allow_absent, expand, open_sources, unite
from serrate.data.sources.digests import stamp_of, stamp_of_folder
from serrate.data.sources.paths import Input, Listing
from serrate.data.summary import (
    Summary,
    describe_columns,
    describe_files,
    find_rare_labels,
    unknown_rates,
)
from serrate.data.survey import check_roles, checking_roles, with_true_roles
from serrate.data.values.chunks import find_column
from serrate.errors import FileError, SerrateError
from serrate.storage import DRAFT, atomic, cache_home, read_record, write_record

RARE = "rare.safetensors"  # How often each value that has no table row was seen.

_VERSION = 1
_KEPT_SECONDS = 7 * 86400
_PROGRESS = ".progress-"
_DESCRIBED_ROWS = 10_000


@dataclass(frozen=True)
class Prepared:
    encoder: Encoder
    train: Dataset
    valid: Dataset | None  # None if no rows are held out.
    summary: Summary
    folder: Path
    reused: bool = True
    whole: Any = None  # With the held-out rows, if they are to be learnt in the end.

    @classmethod
    def open(cls, folder: Path) -> "Prepared":
        record = read_record(folder / "dataset.json", "dataset", _VERSION)
        encoder, summary = Encoder.load(folder), Summary.from_json(record["summary"])
        if any((folder / name).stat().st_size != size for name, size in record["sizes"].items()):
            raise SerrateError(f"The encoded data in {folder} is cut short. Run the command again.")
        train, valid = _datasets(folder, layout := Layout(**record["layout"]), encoder)
        whole = Whole(folder, layout, encoder) if record["whole"] else None
        return cls(encoder, train, valid or None, summary, folder, whole=whole)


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
    whole: bool = False,
    rare: Path | None = None,
) -> Prepared:
    """Fit an encoder to `train`, and encode both sets: paths, URIs, globs, frames or streams.

    With no `valid`, rows are held out as `data` says. With `base`, its features are kept, and its
    vocabularies gain the new values. Memory grows with the distinct values, not with the rows,
    but for histories. The side tables `users` and `items` stand in for those that `data` names.

    With `whole`, rows that are held out are to be learnt in the end, and so earn table rows too.
    `rare` is the `RARE` file of the base's data, whose counts are added to these.

    Processes that ask one cache for the same share the work, and go on from one that was killed.
    """
    home, features = cache or cache_home(), features or {}
    training = expand(train, data.rules)
    no_valid = valid is None or (isinstance(valid, list | tuple) and not valid)
    validation = Listing[Input]() if no_valid else expand(valid, data.rules)
    tables = side_tables(data, users, items)
    data = data.model_copy(
        update={"split_by": data.split_by or data.time, "users": [], "items": []}
    )
    inputs = {"train": training, "valid": validation, **tables}
    key = _key(
        {name: [*map(stamp_of, found), *found.notes()] for name, found in inputs.items()},
        base and digest_encoder(base),
        [whole, rare and hashlib.sha256(rare.read_bytes()).hexdigest()],
        stamp_of_folder(data.text_model),
        [data.model_dump(), {name: settings.model_dump() for name, settings in features.items()}],
        None if validation or data.split_by else seed,
    )
    folder = home / "data" / key
    progress = folder.with_name(_PROGRESS + key)
    plan = partial(_plan, progress, training, validation, tables, data, seed, base)

    def build(features: Mapping[str, FeatureSettings]) -> None:
        with atomic(folder) as draft:
            draft.mkdir()
            _build(draft, *plan(features), base, whole, rare)

    def assist() -> None:
        # Not with side tables or histories, of which each process would hold a copy.
        if len(training) + len(validation) > 1 and not (tables or data.user or folder.exists()):
            with suppress(SerrateError, OSError):  # The stage meets it too, and in its turn.
                work = plan(features)[0]
                work.shelf.fill(work.files(), lambda: not folder.exists())

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _turn(folder, progress, assist):
            with suppress(OSError, ValueError):  # Absent or damaged: it is made again.
                prepared = Prepared.open(folder)
                folder.touch()
                return prepared
            _tidy(folder)
            with_true_roles(build, features)
    except OSError as error:
        at = Path(error.filename or home).resolve()
        if not (at.is_relative_to(home.resolve()) or home.resolve().is_relative_to(at)):
            raise FileError.of(error) from error
        raise SerrateError(
            f"The encoded data cannot be written to {home} ({error.strerror or error}). Make room"
            " there, or set SERRATE_CACHE to another folder."
        ) from error
    return replace(Prepared.open(folder), reused=False)


@contextmanager
def _turn(entry: Path, progress: Path, meanwhile: Callable[[], None]) -> Iterator[None]:
    """Hold an entry's lock. The progress is kept only if the block is stopped from outside."""
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        meanwhile()
        held = lock.acquire()
    with held:
        try:
            yield
        except (SerrateError, OSError):
            shutil.rmtree(progress, ignore_errors=True)
            raise
        shutil.rmtree(progress, ignore_errors=True)


def side_tables(data: DataSettings, users: Any, items: Any) -> dict[str, Any]:
    given = {"users": (users, data.users), "items": (items, data.items)}
    return {
        side: expand(named if own is None else own)
        for side, (own, named) in given.items()
        if named or own is not None
    }


def _plan(
    progress: Path,
    training: Listing[Input],
    validation: Listing[Input],
    tables: Mapping[str, Any],
    data: DataSettings,
    seed: int,
    base: Encoder | None,
    features: Mapping[str, FeatureSettings],
) -> tuple[Pass, Plan, Context | None]:
    """All that comes before the pass. It writes nothing, and is the same in every process."""
    train = open_sources(training, data, data.label)
    valid = open_sources(validation, data, data.label) if validation else Listing()
    optional = list(base.schema.optional if base else ())
    allow_absent(train, optional)
    if data.rules > 1:
        keys = data.weight, data.group, data.split_by, data.user, data.item, data.time
        optional += unite(train, [*data.label, *filter(None, keys)])
    else:
        for part in train:
            while part.partition:
                unread = f"the folders' column {part.partition.popitem()[0]!r}"
                train.passed_over["rules = 1 reads none"].append(unread)
    allow_absent(valid, optional)
    for name in dict.fromkeys(name for part in valid for name in part.columns):
        if not (find_column(name, train[0].columns) or train[0].headerless):
            valid.passed_over["only the validation data has it"].append(f"the column {name!r}")
    schema, plan, context = plan_events(train, valid, tables, data, features, base)
    if schema.weight and schema.weight not in schema.inputs():
        allow_absent(valid, [schema.weight])
    schema.optional = [name for name in schema.inputs() if find_column(name, optional)]
    plan.notes[:0] = [note for found in (train, valid, *tables.values()) for note in found.notes()]
    align_headerless([*train, *valid], schema.headerless_width, [y.name for y in schema.labels])
    trained, held = joined(train, context, data), joined(valid, context, data)
    holdout = Holdout(0 if valid else data.holdout, seed)
    if holdout.share and data.split_by:
        holdout = Holdout.latest(trained, schema, data)
    return Pass(schema, trained, held, data, holdout, progress), plan, context


def _build(
    folder: Path,
    work: Pass,
    plan: Plan,
    context: Context | None,
    base: Encoder | None,
    whole: bool,
    rare: Path | None,
) -> None:
    train, valid = work.train, work.valid
    stage = Stage(work, plan, base.vocabularies if base else {})
    with checking_roles(plan):
        stage.read()
    check_roles(work.schema, plan, stage.tallies, stage.skipped)
    if not stage.rows:
        reasons = stage.skipped.notes()
        raise SerrateError(" ".join([f"{train[0].name} has no rows to train on.", *reasons]))
    if valid and not stage.valid_rows:
        raise SerrateError(f"{valid[0].name} has no rows. Check the step that wrote it.")
    whole, counts = whole and stage.held_rows > 0, read_tensors(rare, "numpy") if rare else {}
    encoder = fit_encoder(plan, stage, base is not None, whole, counts)
    write_tensors(folder / RARE, dict(sorted(counts.items())))
    writer = stage.writer
    writer.move_to(folder)
    encoder = with_context(encoder, context) if context else encoder

    trained, held = _datasets(folder, writer.layout, encoder)
    sample, targets = trained.sample(_DESCRIBED_ROWS)
    encoder.schema.unknown_rates = unknown_rates(encoder, sample)
    encoder.save(folder)
    warnings = [*find_leaks(encoder, sample, targets), *find_rare_labels(encoder, len(held))]
    added = {*context.columns, *context.derived} if context else set()
    summary = Summary(
        describe_files([*train, *valid]),
        len(trained),
        len(held),
        describe_columns(plan, encoder, sample, held.sample(_DESCRIBED_ROWS)[0] if held else None),
        [*stage.skipped.notes(encoder.weight), *plan.notes, *warnings],
        [name for name in plan.columns if name not in added],
    )
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    record = {"summary": asdict(summary), "layout": asdict(writer.layout), "sizes": sizes}
    write_record(folder / "dataset.json", "dataset", _VERSION, record | {"whole": whole})


def _datasets(folder: Path, layout: Layout, encoder: Encoder) -> tuple[Dataset, Dataset]:
    return Dataset(folder, "train", layout, encoder), Dataset(folder, "valid", layout, encoder)


def _key(*facts: object) -> str:
    """The name of a cache entry. It covers this package's code, so an upgrade never meets rows that
    an older release encoded differently."""
    digest = hashlib.sha256(json.dumps(facts).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def digest_encoder(encoder: Encoder) -> str:
    record, arrays = encoder.state()
    digest = hashlib.sha256(json.dumps(record).encode())
    for array in arrays.values():
        digest.update(array.data)
    return digest.hexdigest()


def _is_ours(path: Path, key: str) -> bool:
    """The cache's folder may be a user's too, and a digest is a common name."""
    if path.is_symlink() or not (path.is_dir() and re.fullmatch("[0-9a-f]{32}", key)):
        return False
    with suppress(OSError, SerrateError):
        return bool(read_record(path / "dataset.json", "dataset", sys.maxsize))
    return path.name == _PROGRESS + key or bool(DRAFT.fullmatch(path.name))


def _tidy(entry: Path) -> None:
    """Remove a damaged entry, killed processes' drafts, and whatever was not used for a week."""
    for path in entry.parent.iterdir():
        key = path.name.rpartition("-")[2]
        if path.name == _PROGRESS + entry.name or not (path == entry or _is_ours(path, key)):
            continue
        with suppress(Timeout, FileNotFoundError):
            is_draft = path.name.removeprefix(_PROGRESS) != key
            if key == entry.name:
                shutil.rmtree(path)
            elif is_draft or time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                with FileLock(path.with_name(f"{key}.lock"), timeout=0):  # Held while it is built.
                    shutil.rmtree(path)
