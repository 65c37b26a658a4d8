"""The arguments and the groups of options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from serrate.errors import SerrateError

Maker = str | Callable[..., Any]  # A class of `serrate.data.settings` by name, or any other.
Command = Callable[..., None]
Options = dict[str, tuple[Any, str, str]]  # name: type, flag, help. A list or a Path may repeat.

Run = Annotated[Path, typer.Argument(help="A finished run, or an export of one.", metavar="RUN")]
Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Files, folders or globs.")]
Verify = Annotated[
    bool, typer.Option(help="Check every byte of the model, and map a copy. Slow for huge tables.")
]
Device = Annotated[str, typer.Option(help="cpu or cuda; auto takes the GPU if any.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the model class or graph that RUN holds.")
]
Users = Annotated[
    list[str] | None, typer.Option(help="Add or replace rows of the users' table.", metavar="FILE")
]
Items = Annotated[
    list[str] | None, typer.Option(help="Add or replace rows of the items' table.", metavar="FILE")
]
Ranker = Annotated[
    Path | None, typer.Option(help="A ranker that rescores each list's candidates.", metavar="RUN2")
]
History = Annotated[
    list[str] | None,
    typer.Option(help="Events to take histories from, not the stored ones.", metavar="EVENTS"),
]

_READING: Options = {
    "separator": (str, "--separator", "What stands between cells, such as ';', 'tab' or '::'."),
    "header": (bool, "--header/--no-header", "Whether the first row names the columns."),
    "skip_lines": (int, "--skip-lines", "Lines to skip at the top of each text file."),
    "quote": (str, "--quote", "The character that quotes cells; '' for none."),
    "encoding": (str, "--encoding", "The text's encoding, if not UTF-8: cp1252, utf-16..."),
    "decimal": (str, "--decimal", "The decimal mark: '.' or ','."),
    "date_format": (str, "--date-format", "The form of dates that are not ISO, as '%d/%m/%Y'."),
    "skip_bad_rows": (bool, "--skip-bad-rows", "Skip and count rows that cannot be read."),
}
_ROLES: Options = {
    "label": (list, "--label", "The column to predict, or several as A,B."),
    "positive": (str, "--positive", "The label's value that counts as 1, or a test: '>=4'."),
    "task": (str, "--task", "binary or regression, where the label leaves it in doubt."),
    "loss": (str, "--loss", "A regression's: squared, or poisson to predict nothing negative."),
    "categorical": (list, "--categorical", "Columns to read as categories, as A,B."),
    "numeric": (list, "--numeric", "Columns to read as numbers, as A,B."),
    "vector": (list, "--vector", "Columns to read as vectors of numbers, as A,B."),
    "text": (list, "--text", "Columns of words for a text model to encode, as A,B."),
    "text_model": (str, "--text-model", "A sentence-transformers model: hub name or folder."),
    "ignore": (list, "--ignore", "Columns to leave out, as A,B."),
    "weight": (str, "--weight", "A column of sample weights."),
    "weights": (str, "--weights", "For a recommender, what --weight's values count: A=1,B=5,C=0."),
    "group": (str, "--group", "A column, such as the user, for grouped metrics."),
    "user": (str, "--user", "The column of the user's id."),
    "item": (str, "--item", "The column of the item's id."),
    "time": (str, "--time", "The column of timestamps or numbers that orders the events."),
    "users": (Path, "--users", "A table of users, joined by the column of --user."),
    "items": (Path, "--items", "A table of items, joined by the column of --item."),
    "split_by": (str, "--split-by", "Hold out the latest rows by this column, not random ones."),
}


def column_names(flags: list[str]) -> list[str]:
    """From a flag that may be repeated, and may hold several names as A,B."""
    return [name.strip() for name in ",".join(flags).split(",") if name.strip()]


def _build(model: Maker, options: Options, given: dict[str, Any]) -> Any:
    if callable(model):
        return model(**given)

    from pydantic import ValidationError

    from serrate.data import settings

    for name in given:
        if options[name][0] is list:
            given[name] = column_names(given[name])
    try:
        return getattr(settings, model)(**given)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise SerrateError(f"{options[str(first['loc'][0])][1]}: {reason}.") from None


def with_options(
    target: str, options: Options, model: Maker, command: Command, lazy: bool = False
) -> Command:
    """Replace the command's `target` parameter by a flag for each of the options.

    It receives what `model` makes of only the flags that were given; or if `lazy` a
    function that gives it, so that pydantic may not load.
    """

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in options if (value := arguments.pop(name)) is not None}
        build = functools.partial(_build, model, options, given)
        command(**arguments, **{target: build if lazy else build()})

    own = inspect.signature(command, eval_str=False).parameters
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for name, p in own.items() if name != target]
    for name, (kind, flag, text) in options.items():
        option = typer.Option(flag, help=text, show_default=False)
        annotation = Annotated[(list[str] if kind in (list, Path) else kind) | None, option]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
        )
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


with_reading = functools.partial(with_options, "reading", _READING, "Reading")
with_data = functools.partial(with_options, "data", _ROLES | _READING, "DataSettings")
with_lazy_data = functools.partial(with_data, lazy=True)
