"""A pass over a user's batches: its progress bar, and the batch's number in its errors."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def progress_bar(batches: Iterable[Any], progress: bool | None) -> Any:
    """By default it shows on a terminal and in a notebook."""
    from tqdm.auto import tqdm

    shown = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(batches, disable=not (shown if progress is None else progress), unit="batch")


@contextmanager
def naming(place: str) -> Iterator[None]:
    """An error from inside keeps its type and traceback, and says where it arose."""
    try:
        yield
    except Exception as error:
        if type(error) in (ValueError, TypeError, RuntimeError):
            error.args = (f"{place}: {error}",)
        else:  # its arguments may be more than a message
            error.add_note(f"{place} raised this.")
        raise
