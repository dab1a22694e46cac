import io

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from data import close, related

import jaxsim
from jaxsim import LayerMatrix, LayerSeries, plot

NAMES = (r"$\bad{$", "_hidden", "<b>&")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def texts(figure):
    figure.savefig(io.BytesIO())
    return {text.get_text() for text in figure.findobj(plt.Text)}


def test_heatmap_keeps_names_as_text_and_marks_chance():
    values = np.array([[1, -0.2, np.nan]] * 3)
    ax = plot.heatmap(LayerMatrix(values, NAMES, NAMES, "debiased_cka"), p_values=np.eye(3))
    assert {*NAMES, "-0.20"} <= texts(ax.figure)
    assert ax.images[0].get_clim() == (-0.2, 1)
    assert [patch.get_xy() for patch in ax.patches] == [(i - 0.5, i - 0.5) for i in range(3)]
    with pytest.raises(ValueError, match="Pick one step"):
        plot.heatmap(LayerMatrix(values[None], NAMES, NAMES, "cka"))


@pytest.mark.parametrize("shape, lines", [((3,), 1), ((5, 3), 3)])
def test_series(shape, lines):
    _, ax = plt.subplots()
    assert plot.series(LayerSeries(np.ones(shape), NAMES, "cka"), ax=ax) is ax
    assert len(ax.lines) == lines and set(NAMES) <= texts(ax.figure)


def test_envelope_draws_distinct_pairs():
    values = np.arange(9).reshape(3, 3) / 10
    result = jaxsim.Discrepancy(jaxsim.Envelope(values, values + 0.1, *[values] * 7), NAMES, NAMES, 1, 0, True)
    close(plot.envelope(result).collections[0].get_offsets(), [[0.1, 0.2], [0.2, 0.3], [0.5, 0.6]])


@pytest.mark.slow
def test_profile_marks_the_sharpest_drop():
    x, y = related(40, (4, 4))
    layers = dict(zip(["dead", *NAMES], [x * 0, x, x + 0.1 * y, y], strict=True))
    figure = plot.profile(jax.device_get(jaxsim.profile(layers, x[:, 0] > 0, k=(4, 64))))
    assert {*NAMES, "chance"} <= texts(figure)
    (drop,) = (line for line in figure.axes[0].lines if "drop" in line.get_label())
    assert drop.get_xdata()[0] == 2.5


def test_long_names_stay_distinct_and_leave_the_cells_their_room():
    names = tuple(f"encoder.layers.{i}." + "self_attention.out_projection." * 2 for i in range(6))
    short, long = (plot.heatmap(LayerMatrix(np.eye(6), own, own, "cka")) for own in (tuple("abcdef"), names))
    texts(short.figure), texts(long.figure)
    assert len({label.get_text() for label in long.get_yticklabels()}) == 6
    assert long.bbox.width > 0.8 * short.bbox.width and long.bbox.height > 0.8 * short.bbox.height


def test_a_shorter_series_keeps_the_ticks():
    ax = plot.series(LayerSeries(np.ones(3), NAMES, "cka"))
    plot.series(LayerSeries(np.ones(2), NAMES[:2], "nbs"), ax=ax)
    assert {*NAMES, "CKA, NBS"} <= texts(ax.figure)
