"""Makes values that are near a test's inputs: changed a little, or in one given part."""

import contextlib
import dataclasses
import datetime
import decimal
import fractions
import random
import string
import unicodedata
from typing import Any, Callable

MAX_DEPTH = 4
# One in ten numbers passes a check digit.
DRAWN_NUMBERS = 30
TIME_FIELDS = ("year", "month", "day", "hour", "minute", "second")
SEQUENCES = (list, tuple, set, frozenset)
# Each changes the day and the time of day, and the last three the month and the year.
TIME_STEPS = [datetime.timedelta(days=days, seconds=3661 * abs(days) % 40_000) for days in (1, -2, 62, 400, -400)]
# Past the small numbers that a table of the tested values is likely to hold.
FAR_STEPS = (7, 13)
# A bug that shows only on round numbers shows on their multiples too.
FACTORS = (2, 3)
# Each letter becomes a letter, and each digit a digit.
FOLLOWERS = str.maketrans(
    string.ascii_letters + string.digits,
    f"{string.ascii_lowercase[1:]}a{string.ascii_uppercase[1:]}A1234567898",
)


def next_beyond_ascii(letter: str) -> str:
    """A byte stays a byte."""
    if letter.isascii() or not letter.isalpha() or letter == "\xff":
        return letter
    following = chr(ord(letter) + 1)
    return following if following.isalpha() else letter


def neighbours(value: Any, depth: int = 0) -> "list[Any]":
    """Values of the same kind that differ from it a little."""
    kind = type(value)
    if kind is bool:
        return [not value]
    if kind in (int, decimal.Decimal, fractions.Fraction):
        return [value + 1, value - 1, value + 2, value - 2]
    if kind is float:
        return [value * factor if value else factor - 1 for factor in (1.1, 0.9, 1.5, 0.5)]
    if kind is bytes:
        return [near.encode("latin-1") for near in neighbours(value.decode("latin-1"))]
    if kind is str:
        places = [place for place, letter in enumerate(value) if ord(letter) in FOLLOWERS]
        found = [value + value[-1:] or "a", value[:-1], value.translate(FOLLOWERS)]
        found += [value[:at] + value[at].translate(FOLLOWERS) + value[at + 1 :] for at in places[-1:] + places[:1]]
        found.append("".join(map(next_beyond_ascii, value)))
        # A text of separators alone has no letter to change.
        if not any(map(str.isalnum, value)):
            found += [value * 2, value + "a"]
        return [near for near in dict.fromkeys(found) if near != value]
    if kind in (list, tuple) and value and depth < MAX_DEPTH:
        firsts = [kind([near, *value[1:]]) for near in neighbours(value[0], depth + 1)[-1:]]
        lasts = [kind([*value[:-1], near]) for near in neighbours(value[-1], depth + 1)[:2]]
        return [*firsts, *lasts, value + value[-1:]]
    if kind is dict and value and depth < MAX_DEPTH:
        key = next(iter(value))
        return [{**value, key: near} for near in neighbours(value[key], depth + 1)]
    # A date may leave its range, and a record may check its fields.
    with contextlib.suppress(Exception):
        return near_times(value) or (near_records(value, depth) if depth < MAX_DEPTH else [])
    return []


def near_times(value: Any) -> "list[Any]":
    kind = type(value)
    if kind in (datetime.date, datetime.datetime, datetime.timedelta):
        return [value + step for step in TIME_STEPS]
    if kind is datetime.time:
        moment = datetime.datetime.combine(datetime.date(2000, 1, 1), value)
        return [(moment + step).timetz() for step in TIME_STEPS]
    return []


def fields_of(value: Any) -> "tuple[list[str], Callable[..., Any]]":
    """Those of a named tuple or a dataclass, and what makes a copy with some replaced."""
    kind: Any = type(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return list(kind._fields), kind._replace
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields if field.init], dataclasses.replace


def near_records(value: Any, depth: int) -> "list[Any]":
    """With its first or its last field changed."""
    names, replace = fields_of(value)
    changed = dict.fromkeys(names[:1] + names[-1:])
    return [replace(value, **{name: near}) for name in changed for near in neighbours(getattr(value, name), depth + 1)]


def variants(value: Any) -> "list[Any]":
    """Values of the same kind that some code takes for the same, and other code does not. For an integer, far ones."""
    if type(value) is int:
        return [value + step for step in FAR_STEPS] + [value * factor for factor in FACTORS if abs(value) > 2]
    if type(value) in (str, bytes):
        return [other for other in dict.fromkeys([value.swapcase(), value.lower(), value.upper()]) if other != value]
    return [value[::-1]] if type(value) in (list, tuple) and len(value) > 1 else []


def texts_in(value: Any, depth: int = 0) -> "list[str]":
    if type(value) in (str, bytes):
        return [value.decode("latin-1") if type(value) is bytes else value]
    if depth < MAX_DEPTH and type(value) in (*SEQUENCES, dict):
        items = value.items() if type(value) is dict else value
        return [text for item in items for text in texts_in(item, depth + 1)]
    return []


def is_input(value: Any) -> bool:
    return bool(neighbours(value) or texts_in(value))


def shifted(letter: str, step: int) -> str:
    """Another of its kind. ASCII's punctuation and all spaces stay, since they give a text its form."""
    for alphabet in (string.ascii_lowercase, string.ascii_uppercase, string.digits):
        if letter in alphabet:
            return alphabet[(alphabet.index(letter) + step) % len(alphabet)]
    if letter.isascii() or letter.isspace():
        return letter
    other = chr((ord(letter) + step) % 0x110000)
    return other if unicodedata.category(other) == unicodedata.category(letter) else letter


def substitutes(part: str) -> "list[str]":
    """What may stand in place of a part of an input, the nearest first."""
    if part.isascii() and part.isdigit():
        number = int(part)
        numbers = [number + 1, number - 1, number + 2, *variants(number)]
        # The bug may depend on the last digits alone.
        numbers += [number + step for step in (10, 100, 1000)]
        draws = random.Random(0)
        if len(part) > 1:
            numbers += [draws.randrange(10 ** (len(part) - 1), 10 ** len(part)) for _ in range(DRAWN_NUMBERS)]
        found = [str(other).zfill(len(part)) for other in numbers if other >= 0]
    else:
        found = ["".join(shifted(letter, step) for letter in part) for step in (1, -1, 2)]
        # A long part may hold a word that the input cannot do without.
        places = [at for at, letter in enumerate(part) if shifted(letter, 1) != letter]
        found += [part[:at] + shifted(part[at], 1) + part[at + 1 :] for at in places[-1:] + places[:1]]
    return [other for other in dict.fromkeys(found) if other != part]


def replaced(value: Any, part: str, other: str, depth: int = 0) -> Any:
    """With `other` wherever a text, a key or the digits of a number hold `part`. The value itself if none does."""
    kind: Any = type(value)

    def inner(item: Any) -> Any:
        return replaced(item, part, other, depth + 1)

    def changed(names: Any) -> "dict[str, Any]":
        fields = {name: getattr(value, name) for name in names}
        return {name: new for name, old in fields.items() if (new := inner(old)) is not old}

    # The result may be no number, no date, or no valid record.
    with contextlib.suppress(Exception):
        if kind in (str, int, float, decimal.Decimal):
            return kind(str(value).replace(part, other)) if part in str(value) else value
        if kind is bytes:
            old = part.encode("latin-1")
            return value.replace(old, other.encode("latin-1")) if old in value else value
        if depth > MAX_DEPTH:
            return value
        if kind in (*SEQUENCES, dict):
            items = list(value.items() if kind is dict else value)
            others = [inner(item) for item in items]
            return kind(others) if any(new is not old for new, old in zip(others, items)) else value
        if kind in (datetime.date, datetime.datetime, datetime.time):
            fields = changed(name for name in TIME_FIELDS if hasattr(value, name))
            return value.replace(**fields) if fields else value
        names, replace = fields_of(value)
        if fields := changed(names):
            return replace(value, **fields)
    return value
