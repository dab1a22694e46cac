"""`jaxsim plot`, and the picture of each kind of result."""

import signal
from argparse import Namespace
from typing import Any

import numpy as np

from jaxsim import plot
from jaxsim._analysis.envelope import Discrepancy
from jaxsim._analysis.labels.profile import Profile
from jaxsim._analysis.permutation import PairwisePermutationTest
from jaxsim._cli.outputs import check_outputs, on_interrupt, save_figure
from jaxsim._io.records import read_record, result_of, write_whole
from jaxsim._measures.bounds import Envelope
from jaxsim._plot.figures import PLAIN, labels_of
from jaxsim._results import LayerMatrix, LayerSeries


def replot(arguments: Namespace) -> None:
    """Run `jaxsim plot`: read a result from its JSON file, and write its picture."""
    check_outputs(arguments)
    record = read_record(arguments.a)
    figure = picture(result_of(record, arguments.a), record)
    # Ctrl-C must raise KeyboardInterrupt here, so that the unfinished file is removed.
    with on_interrupt(signal.default_int_handler):
        write_whole({arguments.plot: lambda path: save_figure(figure, path)})


def picture(result: Any, record: dict[str, Any]) -> Any:
    """Draw a result and return the figure, labelled with the names of the input files where `record` has them."""
    if isinstance(result, Profile):
        figure = plot.profile(result)
        figure.suptitle(_file_label(record, "a"), **PLAIN)
        return figure
    if isinstance(result, LayerMatrix | PairwisePermutationTest):
        ax = plot.heatmap(result)
        ax.set_ylabel(_file_label(record, "a"), **PLAIN)
        ax.set_xlabel(_file_label(record, "b"), **PLAIN)
        if "collected" in record:
            ax.set_title(_about_the_samples(record), loc="left", size="small")
        return ax.figure
    if isinstance(result, LayerSeries):
        return plot.series(result).figure
    if isinstance(result, Discrepancy | Envelope):
        return plot.envelope(result).figure
    raise ValueError(f"A result of the kind {type(result).__name__} is a few numbers, and has no picture.")


def _about_the_samples(record: dict[str, Any]) -> str:
    """Say how many samples the models were compared on, and what chance would score."""
    text = f"{record['collected']['samples']:,} samples"
    chance = np.array(record["chance"], float)
    if np.isfinite(chance).any():
        text += f"; chance would score {np.nanmin(chance):.2f} to {np.nanmax(chance):.2f}"
    return text


def _file_label(record: dict[str, Any], side: str) -> str:
    """Return the name of the file "a" or "b", shortened for a figure. It is empty if `record` has no such file."""
    return labels_of([str(record.get(side, ""))])[0]
