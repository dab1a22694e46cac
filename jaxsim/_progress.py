"""A pass over a user's batches: its progress bar, and the batch's number in its errors."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def progress_bar(batches: Iterable[Any], progress: bool | None, label: str | None = None) -> Any:
    """Wrap `batches` in a progress bar. If `progress` is None, the bar shows only on a terminal or in a notebook."""
    from tqdm.auto import tqdm

    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(batches, label, disable=not progress, unit="batch")


@contextmanager
def prefix_errors(place: str) -> Iterator[None]:
    """Make an error from inside the block say that it arose at `place`. The error keeps its type and traceback."""
    try:
        yield
    except Exception as error:
        if type(error) in (ValueError, TypeError, RuntimeError):
            error.args = (f"{place}: {error}",)
        else:  # The arguments of another type of error may be more than a message.
            error.add_note(f"{place} raised this.")
        raise
