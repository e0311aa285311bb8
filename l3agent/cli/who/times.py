"""Reads the time of an abuse report. An hour's error names the wrong tenant, so nothing is guessed."""

import argparse
import contextlib
import datetime
import email.utils
import re

_TIME_AND_ZONE = re.compile(
    r"(?P<time>.*[ T_][0-9]{1,2}:?[0-9]{2}(?::?[0-9]{2}(?:[.,][0-9]+)?)?) *"
    r"(?P<name>[A-Za-z]+)? *(?:(?P<sign>[+-])(?P<hours>[0-9]{1,2})(?::?(?P<minutes>[0-5][0-9]))?)?"
    # As in a mail's header, where the offset counts and the name is a comment.
    r"(?: *\([A-Za-z ]+\))?"
)
_UTC = ("", "Z", "UT", "UTC", "GMT")
_ADD_AN_OFFSET = "give Z, or an offset such as +02:00"


def _without_zone(text: str) -> datetime.datetime | None:
    """A mail's date has the month's name."""
    read = (
        email.utils.parsedate_to_datetime
        if re.search("[A-Za-z]{3}", text)
        else datetime.datetime.fromisoformat
    )
    with contextlib.suppress(ValueError):
        return read(text)
    return None


def parse_time(text: str) -> datetime.datetime:
    """ISO 8601, or the form of a mail's `Date` header."""
    found = _TIME_AND_ZONE.fullmatch(" ".join(text.split()))
    time = _without_zone(found["time"]) if found else None
    if not found or not time or time.tzinfo or not 1970 < time.year < 9000 or int(found["hours"] or 0) > 14:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2026-03-01T14:05:09Z")
    if (found["name"] or "").upper() not in _UTC:
        raise argparse.ArgumentTypeError(
            f"{found['name']} in {text!r} can mean several things: {_ADD_AN_OFFSET}"
        )
    if not found["name"] and not found["sign"]:
        raise argparse.ArgumentTypeError(f"{text!r} has no time zone: {_ADD_AN_OFFSET}")
    offset = datetime.timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
    return time.replace(tzinfo=datetime.timezone(-offset if found["sign"] == "-" else offset))
