"""Prints the one JSON document that a command may write to standard output."""

import json
import re
from contextvars import ContextVar

_is_printed = ContextVar("is_printed", default=False)


def print_document(document: object) -> None:
    """Unlike pydantic, this can print a file name that is not UTF-8. Invalid bytes become hexadecimal escapes."""
    text = json.dumps(document, indent=2, ensure_ascii=False)
    print_serialised(re.sub("[\udc80-\udcff]", lambda found: f"\\\\x{ord(found[0]) - 0xDC00:02x}", text))


def print_serialised(text: str) -> None:
    """JSON escapes only the first 32 control characters, so this escapes the others that a terminal would obey."""
    print(re.sub("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: f"\\u{ord(found[0]):04x}", text), flush=True)
    _is_printed.set(True)


def has_printed_document() -> bool:
    return _is_printed.get()
