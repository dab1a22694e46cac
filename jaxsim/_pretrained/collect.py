"""`pretrained.collect`: from the names of models to layers that can be compared."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from jaxsim._capture.choice import LayerSelector, blocks
from jaxsim._extras import requires_extra
from jaxsim._inputs.labels import is_integer
from jaxsim._pretrained.texts import as_texts
from jaxsim._warn import warn

BATCH_SIZE = 16
_MANY_REPEATS = 0.1  # as a share of the texts


def collect(
    *models: Any,
    texts: Iterable[str] | str | os.PathLike[str] | None = None,
    images: Iterable[Any] | str | os.PathLike[str] | None = None,
    unit: Literal["auto", "text"] = "auto",
    layers: LayerSelector = blocks,
    batch_size: int = BATCH_SIZE,
    directory: str | os.PathLike[str] | None = None,
    drop_outliers: bool = True,
) -> tuple[Any, ...]:
    """Run models of Hugging Face's transformers on the same texts or images, and return layers with matching rows.

    A typical use is `a, b, groups = collect(name_a, name_b, texts=texts)`, and then
    `jaxsim.pairwise(a, b, measure="debiased_cka", groups=groups)`.

    A sample of a text is a token where the tokenisers agree, and otherwise the mean of a run of tokens that
    `common_segments` finds. A sample of images is the mean of one image's patches or pixels. Padding, special tokens
    and outliers are left out, and so is the end of a text that has more tokens than a model takes, or than 2,048. Their
    numbers are printed to the standard error.

    Models that are given by name are loaded one at a time, on a GPU if there is one. No code from the hub is run.

    Args:
        *models: One or more models. Each is a hub name, a folder that `save_pretrained` wrote, or a pair of a loaded
            model and its tokeniser or image processor. A head or the decoder of an encoder-decoder is not run.
        texts: Strings, or the path of a UTF-8 file with one text a line. Its empty lines are skipped.
        images: Paths, Pillow images or arrays of uint8; or a folder, whose images, with those of its subfolders, are
            taken in the order of their paths. Each is turned upright, and gets each model's own preprocessing.
        unit: "text" makes each text one sample, the mean of its tokens.
        layers: The submodules to capture in every model, as for `capture.torch`. They are named as in the model without
            its head, or in its encoder. By default they are its blocks.
        batch_size: The number of texts or images that a model gets at once. It does not change the samples.
        directory: A folder in which to store the results, as `capture.collect` does, so that memory does not grow with
            the data. For a while it needs room for two copies.
        drop_outliers: Whether to leave out huge tokens, also those of images, by the rule of `jaxsim.outliers`. The
            usual size in a layer is taken from 32 of the inputs. A segment that holds such a token is left out of all
            models.

    Returns:
        For each model, an `OrderedDict` of NumPy arrays of shape (samples, features). Last come the groups, which hold
        for each sample the number of its text or image, counted from 0. So `labels[groups]` are the samples' labels.

    Raises:
        ModuleNotFoundError: If the extra `models` is not installed.
        OSError: If a model, the file of texts or an image cannot be read.
        TypeError: If there is no model, or not exactly one of `texts` and `images`; or if one has the wrong type.
        ValueError: If an option is invalid, a model lacks weights, a layer does not fit its inputs, or no sample is
            left; or if, without `directory`, a model's layers would take more than 8 GiB.

    Warns:
        JaxsimWarning: If many texts are repeats, or a folder of images holds other files too.
    """
    if not models:
        raise TypeError("collect takes one or more models, and then texts= or images=.")
    if (texts is None) == (images is None):
        raise TypeError("collect needs either texts= or images=.")
    if unit not in ("auto", "text") or (unit == "text" and texts is None):
        raise ValueError(f"unit must be 'auto', or 'text' for texts, but is {unit!r}.")
    if not (is_integer(batch_size) and batch_size >= 1):
        raise ValueError(f"batch_size must be an integer from 1, but is {batch_size!r}.")
    with requires_extra("models"):
        from jaxsim._pretrained.images import as_images
        from jaxsim._pretrained.run import Options, collect_models

    if texts is not None:
        inputs = as_texts(texts)
        _warn_of_repeats(inputs)
    else:
        inputs = as_images(images)  # pyright: ignore[reportArgumentType]
    options = Options(unit, batch_size, None if directory is None else Path(directory), drop_outliers)
    collection = collect_models(models, [layers] * len(models), inputs, texts is not None, options)
    return *collection.sets, collection.groups


def _warn_of_repeats(texts: list[str]) -> None:
    repeats = len(texts) - len(set(texts))
    if repeats > _MANY_REPEATS * len(texts):
        warn(
            f"{repeats:,} of {len(texts):,} texts are repeats. Each is a group of its own, so they raise the score of "
            "unrelated layers. Drop them, or use np.array(texts)[groups] as the groups."
        )
