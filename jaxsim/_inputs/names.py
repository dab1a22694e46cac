"""Picks layers by name or shell pattern."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence


def unknown_name(name: str, names: Iterable[str], where: str = "") -> ValueError:
    nearest = difflib.get_close_matches(name, list(names), n=5, cutoff=0)
    return ValueError(f"No layer{where} is named {name!r}. The nearest names are: {', '.join(map(repr, nearest))}.")


def as_patterns(wanted: str | Iterable[str] | None) -> list[str] | None:
    return None if wanted is None else [wanted] if isinstance(wanted, str) else list(map(str, wanted))


def select(names: Sequence[str], wanted: list[str] | None, where: str = "") -> list[str]:
    """The names that equal a wanted one, or match it as a shell pattern, in the order wanted."""
    if wanted is None:
        return list(names)
    chosen = []
    for pattern in wanted:
        matches = [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not matches:
            raise unknown_name(pattern, names, where)
        chosen += matches
    return list(dict.fromkeys(chosen))


def listed(names: Sequence[str], at_most: int = 8) -> str:
    """For a message."""
    return ", ".join(map(repr, names[:at_most])) + f" and {len(names) - at_most} more" * (len(names) > at_most)
