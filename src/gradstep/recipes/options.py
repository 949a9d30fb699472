"""Command-line options from the fields of dataclasses, and the types that check their values."""

import math
import os
import re
import unicodedata
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, field, fields
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

LossScale = Literal["auto", "dynamic"] | float | None


def option(
    default: Any,
    parse: Callable[[str], Any] | None,
    help: str,
    *,
    unset: str = "",
    one_of: str = "",
    **argument: Any,
) -> Any:
    """A dataclass field that is also an option. A `bool` or a `Literal` needs no `parse`.

    `unset` explains a default of None. Options with the same `one_of` exclude each other.
    `argument` goes to `add_argument`.
    """
    argument |= dict(type=parse) if parse else {}
    metadata = dict(help=help, unset=unset, one_of=one_of, argument=argument)
    return field(default=default, metadata=metadata)


def add_options(parser: ArgumentParser, kinds: Mapping[str, type]) -> None:
    """Adds an option for each field of the dataclasses, under the titles of those that have it.

    One of them declares it with `option`, and the others may give it another default. An option
    that is not given stays out of the result, so that each dataclass keeps its own default.
    """
    owners: dict[str, dict[str, Field[Any]]] = defaultdict(dict)
    for title, kind in kinds.items():
        for each in fields(kind):
            owners[each.name][title] = each
    sections: dict[str, Any] = {}
    exclusive: dict[str, Any] = {}
    for name, by_title in owners.items():
        declared = next((each for each in by_title.values() if each.metadata), None)
        if declared is None:  # a positional argument, which the caller adds
            continue
        title = "" if len(by_title) == len(kinds) > 1 else ", ".join(by_title)
        if title not in sections:
            sections[title] = parser.add_argument_group(title) if title else parser
        group = sections[title]
        if key := declared.metadata["one_of"]:
            if key not in exclusive:
                exclusive[key] = group.add_mutually_exclusive_group()
            group = exclusive[key]

        argument = dict(declared.metadata["argument"], required=declared.default is MISSING)
        if declared.type is bool:
            argument["action"] = "store_true"
        elif get_origin(declared.type) is Literal:
            argument["choices"] = get_args(declared.type)
        help = declared.metadata["help"] + _defaults(by_title, declared.metadata["unset"])
        group.add_argument(flag(name), default=SUPPRESS, help=help, **argument)


def flag(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def _defaults(by_title: Mapping[str, Field[Any]], unset: str) -> str:
    titles = defaultdict(list)
    for title, each in by_title.items():
        value = unset if each.default in (None, ()) else each.default
        if each.type is not bool and value not in ("", MISSING):
            titles[value].append(title)
    cases = [f"{v} for {', '.join(t)}" if len(titles) > 1 else f"{v}" for v, t in titles.items()]
    return f" (default: {'; '.join(cases)})" if cases else ""


def between(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        value = _amount(text)
        if value is None or not least <= value <= most or value != int(value):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")
        return int(value)

    return whole_number


def expected_count(text: str) -> float:
    value = _amount(text)
    return positive(text if value is None else str(value))


def _amount(text: str) -> Decimal | None:
    """A number of things as people write it: 60000, 60,000, 60 000, 60_000 or 6e4."""
    text = text.strip()
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ArgumentTypeError(
            f"the point in {text!r} may set off thousands or a fraction: write "
            f"{text.replace('.', '')} or {text}0"
        )
    if re.fullmatch(r"[1-9]\d{0,2}([,'\s]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    try:
        value = Decimal(text)
    except InvalidOperation:
        return None
    return value if value.is_finite() else None


def such_that(fits: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not fits(value):
            raise ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return number


count = between(1, 10**9)
positive = such_that(lambda x: x > 0, "a positive number")
not_negative = such_that(lambda x: x >= 0, "a number from 0 up")
below_one = such_that(lambda x: 0 < x < 1, "a number above 0 and below 1")
up_to_one = such_that(lambda x: 0 < x <= 1, "a number above 0 and at most 1")


def scale(text: str) -> LossScale:
    words: dict[str, LossScale] = {"auto": "auto", "dynamic": "dynamic", "none": None}
    number = such_that(lambda x: x > 0, "auto, dynamic, none or a positive number")
    return words[text.lower()] if text.lower() in words else number(text)


def unquoted_number(text: str) -> int:
    if not text.isdecimal() or len(text) > 1000:
        # A private run's seed is a secret, and so is a near miss.
        raise ArgumentTypeError("it must be a whole number from 0 up, of at most 1000 digits")
    return int(text)


def name(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # as the names of folders are read


def path(text: str) -> Path:
    if not text:  # usually an unset shell variable, which Path would read as "."
        raise ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # shells leave the ~ in --out=~/x alone
