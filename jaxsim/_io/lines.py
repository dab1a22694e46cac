"""Text files with one entry a line."""

import unicodedata
from pathlib import Path


def read_lines(path: Path, entry: str) -> list[str]:
    """Return the lines of a UTF-8 file, without the white space around each. `entry` says what a line holds.

    The ways in which editors and systems write the same text give the same lines.
    """
    remedy = f"Save it as UTF-8, with one {entry} a line."
    try:
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. {remedy}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds a NUL character, as UTF-16 and binary files do. {remedy}")
    text = unicodedata.normalize("NFC", text.replace("\N{BYTE ORDER MARK}", ""))
    return [line.strip() for line in text.rstrip().split("\n")]
