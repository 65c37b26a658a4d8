"""The flags that name suites, peers and formats."""

from collections.abc import Iterable, Sequence

from serrate.errors import SerrateError


def split_names(text: str | None) -> list[str]:
    return list(dict.fromkeys((text or "").replace(",", " ").split()))


def check_choices(flag: str, given: Iterable[object], choices: Sequence[object]) -> None:
    for value in given:
        if value not in choices:
            listed = ", ".join(map(str, choices))
            raise SerrateError(f"{flag} has no {value!r}. Choose from {listed}.")
