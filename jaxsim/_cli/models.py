"""Runs the models that a command names on its --texts or --images."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsim._capture.choice import blocks
from jaxsim._extras import requires_extra
from jaxsim._pretrained.collect import BATCH_SIZE
from jaxsim._pretrained.texts import as_texts

if TYPE_CHECKING:
    from jaxsim._pretrained.run import Collection

# These options, with their defaults, describe arrays in files.
_FOR_FILES = {"mask": None, "reduce": "flatten", "feature_axis": -1, "layer_axis": None, "groups": None}
_FOR_MODELS = {"unit": "auto", "directory": None}


def runs_models(arguments: Namespace) -> bool:
    """Return whether A and B are models and not files, and refuse the options that serve only the other kind."""
    has_inputs = arguments.texts is not None or arguments.images is not None
    for name, default in (_FOR_FILES if has_inputs else _FOR_MODELS).items():
        if getattr(arguments, name, default) != default:
            kind = "files of activations, and not to models" if has_inputs else "models, with --texts or --images"
            raise ValueError(f"--{name.replace('_', '-')} applies to {kind}.")
    for path in (arguments.a, getattr(arguments, "b", None)):
        if path is None or has_inputs:
            continue
        if (path / "config.json").is_file():
            raise ValueError(f"{path} is a model. Give it --texts or --images to run on.")
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder. If it is a model, add --texts or --images.")
    return has_inputs


def read_inputs(arguments: Namespace) -> list[Any]:
    """Return the texts, or the paths of the images."""
    if arguments.texts is not None:
        return as_texts(arguments.texts)
    with requires_extra("models"):
        from jaxsim._pretrained.images import as_images

    return as_images(arguments.images)


def run_models(
    models: list[Path], layers: list[list[str] | None], inputs: list[Any], unit: str, arguments: Namespace
) -> "Collection":
    """Collect the layers of each model that match its patterns, or else its blocks."""
    with requires_extra("models"):
        from jaxsim._pretrained.run import Options, collect_models

    names = [model.as_posix() for model in models]
    options = Options(unit, arguments.batch_size or BATCH_SIZE, arguments.directory, drop_outliers=True)
    selectors = [patterns or blocks for patterns in layers]
    return collect_models(names, selectors, inputs, arguments.texts is not None, options)


def record_of_run(collection: "Collection", unit: str, arguments: Namespace) -> dict[str, Any]:
    """Return what a JSON result says of the models' inputs."""
    inputs = {"texts": arguments.texts, "unit": unit} if arguments.texts else {"images": arguments.images}
    left_out = dict(zip("ab", map(dict, collection.left_out), strict=False))
    return {"collected": {**inputs, "samples": len(collection.groups), "left_out": left_out}}
