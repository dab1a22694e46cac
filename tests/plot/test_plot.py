import io

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from data import close, related

import jaxsim
from jaxsim import JaxsimWarning, LayerMatrix, LayerSeries, plot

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


def test_a_difference_is_drawn_about_zero():
    before, after = (
        LayerMatrix(np.array([x] * 3), NAMES, NAMES, "nbs") for x in ([0.5, 0.5, 0.5], [0.25, 0.6, np.nan])
    )
    ax = plot.heatmap(after - before)
    assert ax.images[0].get_clim() == (-0.25, 0.25) and "difference in NBS" in texts(ax.figure)
    bottom, top = plot.series((after - before)[0]).get_ylim()
    assert -bottom == top > 0.25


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


def test_no_legend_for_hatching_that_is_not_there():
    assert plot.heatmap(LayerMatrix(np.eye(3), NAMES, NAMES, "cka"), p_values=np.zeros((3, 3))).get_legend() is None


def test_a_log_has_its_own_steps_and_bands():
    log = [LayerSeries(np.arange(3.0) * i, NAMES, "nbs") for i in range(2)]
    ax = plot.series(log, steps=[100, 400], error=0.5)
    close(ax.lines[2].get_xydata(), [[100, 0], [400, 2]])
    close(ax.collections[2].get_paths()[0].get_extents().extents, [100, -0.5, 400, 2.5])
    ax = plot.series({"one": log[0]}, error={"one": LayerSeries(np.arange(3), NAMES[::-1], "nbs")})
    assert {(0, 2), (2, 0)} <= set(map(tuple, ax.collections[0].get_paths()[0].vertices))
    with pytest.raises(ValueError, match="steps needs one number for each"):
        plot.series(log, steps=[1, 2, 3])


def test_models_of_different_depths_share_a_picture():
    sizes = dict(zip(NAMES, (2, 3, 5), strict=True))
    ax = plot.series({name: LayerSeries(np.ones(n), tuple("abcde"[:n]), "cka") for name, n in sizes.items()})
    assert {*NAMES, "relative depth"} <= texts(ax.figure)
    close(ax.lines[1].get_xdata(), [0, 0.5, 1])
    ax = plot.series({names: LayerSeries(np.ones(2), tuple(names), "cka") for names in ("ab", "cd")})
    assert ax.get_xlabel() == "position"

    def profile(n, k):
        by_k = np.ones((n, 1)) * np.array([k])
        return jaxsim.Profile(tuple("abcde"[:n]), k, *np.ones((2, n - 1)), *np.ones((3, n)), by_k, by_k, by_k[0])

    figure = plot.profile({NAMES[0]: profile(3, (4, 8)), NAMES[1]: profile(5, (8, 16))})
    assert {*NAMES[:2], "Order (0 is chance), k = 8"} <= texts(figure)
    assert [list(line.get_ydata()) for line in figure.axes[5].lines] == [[8] * 3, [8] * 5]


def overlap(labels):
    """Whether two of these upright texts touch."""
    boxes = [label.get_window_extent() for label in labels if label.get_visible()]
    return any(box.overlaps(other) for i, box in enumerate(boxes) for other in boxes[:i])


@pytest.mark.parametrize(
    "width, panels, has_numbers", [(5.5, 1, True), (3.25, 1, False), (5.5, 3, False), (3.25, 3, False)]
)
def test_nothing_overprints_at_the_widths_of_a_paper(width, panels, has_numbers):
    names = tuple(map(str, range(13)))
    figure, axes = plt.subplots(1, panels, figsize=(width, 0.8 * width / panels), layout="constrained", squeeze=False)
    for ax in axes[0]:
        plot.heatmap(LayerMatrix(np.eye(13), names, names, "cka"), ax=ax, colorbar=panels == 1)
    figure.draw_without_rendering()
    assert len(figure.axes) == (2 if panels == 1 else 3)
    assert [text.get_visible() for text in ax.texts] == [has_numbers] * 169
    for labels in (ax.texts, ax.get_xticklabels(), ax.get_yticklabels()):
        assert not overlap(labels)
    assert all(label.get_text() == str(label.get_position()[0]) for label in ax.get_xticklabels())
    assert len(ax.get_xticklabels()) >= 3


@pytest.mark.parametrize("size", [(3.25, 4.6), (5.5, 3.6), (13, 7)])
def test_a_profiles_legend_covers_no_panel(size):
    result = jaxsim.Profile(NAMES, (4, 8), *np.ones((2, 2)), *np.ones((3, 3)), *np.ones((2, 3, 2)), np.ones(2))
    figure = plot.profile(result, figure=plt.figure(figsize=size))
    assert {"CKA", "k = 8", "chance"} <= texts(figure)
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert not any(box.overlaps(ax.bbox) or ax.get_legend() for ax in figure.axes) and box.width < figure.bbox.width


def test_a_matrix_with_one_column_is_a_curve():
    matrix = LayerMatrix(np.arange(9.0).reshape(3, 3), NAMES, NAMES, "cka")
    close(plot.series(matrix[:, :1], error=matrix[:, 1:2]).lines[0].get_ydata(), [0, 3, 6])
    close(plot.series({"row": matrix[:1, :]}).lines[0].get_ydata(), [0, 1, 2])
    with pytest.raises(TypeError, match=r"only if it has one column or one row, but this has shape \(3, 3\)"):
        plot.series(matrix)


SCORES = LayerSeries(np.array([0.9, 0.8]), ("h.0", "h.2"), "nbs")


@pytest.mark.parametrize("result, labels", [(SCORES, ["a", "$b{$"]), ([SCORES] * 2, ["a: h.0", "a: h.2"])])
def test_a_legend_of_the_users_own(result, labels):
    ax = plot.series({"a": result, "$b{$": result}, legend=False)
    assert ax.get_legend() is None
    legend = ax.figure.legend()
    ax.figure.savefig(io.BytesIO())
    assert [text.get_text().replace("\\", "") for text in legend.get_texts()][:2] == labels


def test_models_drawn_one_after_another_share_the_legend():
    ax = plot.series({"_a": SCORES, "$b{$": SCORES})
    legend = plot.series({"c": SCORES}, ax=ax).get_legend()
    ax.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in legend.get_texts()] == ["_a", "$b{$", "c"]
    assert [line.get_color() for line in legend.get_lines()] == [line.get_color() for line in ax.lines]


def test_a_model_keeps_its_colour_in_all_panels_of_a_figure():
    _, (left, right) = plt.subplots(1, 2)
    plot.series({"int8": SCORES, "int4": SCORES}, ax=left)
    plot.series({"float32": SCORES, "int4": SCORES, "int8": SCORES}, ax=right)
    int8, int4 = (line.get_color() for line in left.lines)
    new, *known = (line.get_color() for line in right.lines)
    assert known == [int4, int8] and new not in known


def test_a_series_names_what_it_cannot_draw_and_warns_of_another_measures_error():
    with pytest.raises(TypeError, match="holds a dict"):
        plot.series([SCORES.to_dict()] * 2)
    with pytest.warns(JaxsimWarning, match="error is for 'cka', but the scores are by 'nbs'"):
        plot.series(SCORES, error=LayerSeries(SCORES.values, SCORES.names, "cka"))


def test_the_title_of_a_statistic_of_one_layer():
    assert plot.series(LayerSeries(SCORES.values, SCORES.names, "effective_rank")).get_ylabel() == "effective rank"
