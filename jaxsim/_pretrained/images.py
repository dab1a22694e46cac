"""Images, as a viewer shows them, and the patches or pixels of each model that are averaged."""

import math
import mimetypes
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from jaxsim._inputs.names import listed
from jaxsim._pretrained.batches import Batch, Positions, evenly_spaced
from jaxsim._warn import warn

if TYPE_CHECKING:
    from jaxsim._pretrained.models import Model

_NEWER_SUFFIXES = (".webp", ".avif", ".jfif", ".jxl")  # Python's table of file types may lack these.
_MOST_SPECIAL_TOKENS = 16  # A vision transformer has a class token, and perhaps a few registers, before its patches.


def as_images(images: Iterable[Any] | str | os.PathLike[str]) -> list[Any]:
    """Return the user's images as a list. Those of a folder are its files and its subfolders', sorted by path."""
    if isinstance(images, str | os.PathLike):
        images = _files_in(Path(images))
    if isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[-1] <= 4:
        raise TypeError(f"images has shape {images.shape}, like a single image. Pass a list of images.")
    images = list(images)
    if not images:
        raise ValueError("images is empty.")
    for number, image in enumerate(images):
        if isinstance(image, str | os.PathLike):
            with _reading(image, number):
                Image.open(image).close()  # This reads only the header, so that most faults show before any model runs.
        elif not isinstance(image, Image.Image) and getattr(image, "dtype", None) != np.uint8:
            raise TypeError(
                f"Image {number} must be a path, a Pillow image, or a NumPy array of uint8 with any channels last. "
                "Each model resizes and normalises it in its own way."
            )
    return images


def _files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such folder of images.")
    files = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    images = sorted(filter(_is_named_as_an_image, files))
    if not images:
        raise ValueError(f"{folder} holds no images.")
    others = sorted(file.relative_to(folder).as_posix() for file in set(files) - set(images))
    if others:
        warn(f"These files in {folder} are not named as images, so they are left out: {listed(others, at_most=3)}.")
    return images


def _is_named_as_an_image(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in _NEWER_SUFFIXES or mimetypes.types_map.get(suffix, "").startswith("image/")


@contextmanager
def _reading(image: Any, number: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        name = image if isinstance(image, str | os.PathLike) else f"image {number}"
        raise OSError(f"Cannot read {name}: {error}") from None


def _as_shown(image: Any) -> Image.Image:
    """Return the image upright and in RGB, with white behind its transparent parts."""
    if isinstance(image, str | os.PathLike):
        with Image.open(image) as opened:
            return _as_shown(opened)
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion would cut the values off at 255.
        image = Image.fromarray(np.uint8(np.asarray(image) >> 8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers of no fixed range. Convert it to 8 or 16 bits.")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


@dataclass(frozen=True)
class Images:
    images: list[Any]
    models: Sequence["Model"]

    noun = "image"
    takes_means = True

    def __len__(self) -> int:
        return len(self.images)

    def spread(self, count: int) -> Sequence[int]:
        return evenly_spaced(range(len(self)), count)

    def batch(self, numbers: Sequence[int], model: int) -> Batch:
        shown = []
        for number in numbers:
            with _reading(self.images[number], number):
                shown.append(_as_shown(self.images[number]))
        own_model = self.models[model]
        pixels = own_model.preprocessor(shown, return_tensors="pt")["pixel_values"]
        height, width = pixels.shape[-2:]

        def positions_of(name: str, x: Any) -> Positions:
            if not 2 <= x.ndim <= 4 or len(x) != len(numbers):
                raise ValueError(
                    f"layer {name!r} has shape {tuple(x.shape)}, so neither the tokens nor the feature maps of "
                    f"{len(numbers)} images. Choose other layers."
                )
            special_tokens = _special_tokens(x.shape[1], own_model.config, height, width) if x.ndim == 3 else 0
            is_convolutional = x.ndim == 4 and _has_channels_first(x.shape, height, width)
            if is_convolutional:
                x = x.movedim(1, -1)
            x = x.reshape(len(x), -1, x.shape[-1])
            is_special = np.broadcast_to(np.arange(x.shape[1]) < special_tokens, x.shape[:2])
            return Positions(x, np.where(is_special, -1, 0), is_special, are_tokens=not is_convolutional)

        return Batch({"pixel_values": pixels}, positions_of, Counter())


def _special_tokens(tokens: int, config: Any, height: int, width: int) -> int:
    """Return how many of a layer's tokens stand before the patches."""
    patch_size = getattr(getattr(config, "vision_config", config), "patch_size", None)
    if patch_size is None:
        return 0
    patch_height, patch_width = np.broadcast_to(patch_size, 2)
    surplus = tokens - (height // patch_height) * (width // patch_width)
    return surplus if 0 < surplus <= _MOST_SPECIAL_TOKENS else 0


def _has_channels_first(shape: Sequence[int], height: int, width: int) -> bool:
    """Return whether the last two axes have the image's proportions, and not the two before the last."""

    def distortion(rows: int, columns: int) -> float:
        return abs(math.log(rows * width / (columns * height)))

    return distortion(shape[2], shape[3]) <= distortion(shape[1], shape[2])
