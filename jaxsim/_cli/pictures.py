"""`jaxsim plot`, and the picture of each kind of result."""

import signal
from argparse import Namespace
from typing import Any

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
    check_outputs(arguments)
    record = read_record(arguments.a)
    figure = picture(result_of(record, arguments.a), record)
    with on_interrupt(signal.default_int_handler):
        write_whole({arguments.plot: lambda path: save_figure(figure, path)})


def picture(result: Any, record: dict[str, Any]) -> Any:
    """The figure, with the names of the files where `record` has them."""
    a, b = (labels_of([str(record.get(side, ""))])[0] for side in "ab")
    if isinstance(result, Profile):
        figure = plot.profile(result)
        figure.suptitle(a, **PLAIN)
        return figure
    if isinstance(result, LayerMatrix | PairwisePermutationTest):
        ax = plot.heatmap(result)
        ax.set_ylabel(a, **PLAIN)
        ax.set_xlabel(b, **PLAIN)
        return ax.figure
    if isinstance(result, LayerSeries):
        return plot.series(result).figure
    if isinstance(result, Discrepancy | Envelope):
        return plot.envelope(result).figure
    raise ValueError(f"A result of the kind {type(result).__name__} is a few numbers, and has no picture.")
