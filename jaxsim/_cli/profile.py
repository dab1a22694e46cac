"""`jaxsim profile`: the class structure of each layer of a model or a file."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim._analysis.labels.profile import Profile
from jaxsim._analysis.labels.profile import profile as profile_layers
from jaxsim._cli.causes import cause_in_array, dead_features, report
from jaxsim._cli.files import read_labels, read_layers, row_options
from jaxsim._cli.models import read_inputs, record_of_run, run_models, runs_models
from jaxsim._cli.outputs import check_outputs, write_outputs
from jaxsim._cli.pictures import picture
from jaxsim._inputs.names import listed
from jaxsim._measures.cka import CKA
from jaxsim._results import number
from jaxsim._warn import warn


def profile(arguments: Namespace) -> None:
    """Run `jaxsim profile`: print the profile, explain its undefined values, and write the output files."""
    check_outputs(arguments)
    if arguments.labels is None and arguments.images is None:
        raise ValueError("profile needs --labels, or --images with one subfolder for each class.")
    if runs_models(arguments):
        layers, labels, about_the_run = _run_the_model(arguments)
    else:
        layers = read_layers(arguments.a, arguments.layers, arguments)
        labels = _checked_labels(arguments)
        about_the_run = {}
    options = row_options(arguments)

    result = profile_layers(layers, labels, k=tuple(arguments.k), **options)
    _print_profile(result)
    undefined = report(arguments.a, _causes_of_nan(result, layers, options))

    record = {
        "command": "profile",
        "a": arguments.a,
        "labels": arguments.labels,
        **vars(result),
        "undefined": undefined,
        **about_the_run,
    }
    write_outputs(arguments, record, lambda: picture(result, record))


def _run_the_model(arguments: Namespace) -> tuple[Mapping[str, np.ndarray], np.ndarray, dict[str, Any]]:
    """Return the layers, their labels and the run's record. A text is one sample, or its tokens would be neighbours."""
    inputs = read_inputs(arguments)
    if arguments.labels is None:
        labels = _subfolders_of(inputs, arguments.images)
    else:
        labels = _checked_labels(arguments)
    if len(labels) != len(inputs):
        kind = "texts that are not empty" if arguments.texts else "images"
        raise ValueError(f"{arguments.labels} holds {len(labels):,} labels, but there are {len(inputs):,} {kind}.")
    collection = run_models([arguments.a], [arguments.layers], inputs, "text", arguments)
    return collection.sets[0], labels[collection.groups], record_of_run(collection, "text", arguments)


def _subfolders_of(files: list[Path], folder: Path) -> np.ndarray:
    """Return the class of each image, which is the subfolder of `folder` that it lies in."""
    remedy = "Put the images of each class in a subfolder, or give --labels."
    for file in files:
        if file.parent == folder:
            raise ValueError(f"{file} has no class. {remedy}")
    labels = np.array([file.relative_to(folder).parts[0] for file in files])
    if len(set(labels)) < 2:
        raise ValueError(f"{folder} has only one subfolder of images. {remedy}")
    return labels


def _checked_labels(arguments: Namespace) -> np.ndarray:
    labels = read_labels(arguments)
    if labels.dtype.kind == "U":
        _check_text_labels(labels, arguments.labels)
    return labels


def _check_text_labels(labels: np.ndarray, path: Path) -> None:
    """Refuse labels that are all different. Warn of a label that occurs once, which may be a typo or a header."""
    classes, sizes = np.unique(labels, return_counts=True)
    if sizes.max() == 1:
        raise ValueError(f"No label occurs twice in {path}. It must hold the classes alone, one a line.")
    singletons = classes[sizes == 1].tolist()
    if singletons:
        shown = listed(singletons, at_most=5)
        warn(f"{path} gives only one sample the label {shown}. A slip or a header counts as a class too.")


def _print_profile(result: Profile) -> None:
    """Print the table with its legend and the chance levels, and warn of any k that is too large."""
    chance_by_k = dict(zip(result.k, np.asarray(result.label_entropy_chance), strict=True))
    print(result)
    print("CKA and NBS are with the layer before. PR is the participation ratio.")
    print("LLE(k) is the entropy of the labels of k neighbours, in bits. Order(k) is 0 at chance, and 1 at LLE 0.")
    print("LLE at chance:", ", ".join(f"{number(chance)} (k = {k})" for k, chance in chance_by_k.items()))
    too_large = [k for k, chance in chance_by_k.items() if np.isnan(chance)]
    if too_large:
        warn(f"k = {', '.join(map(str, too_large))} is undefined (NaN): k must be below the number of samples.")


def _causes_of_nan(result: Profile, layers: Mapping[str, Any], options: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the name of each layer whose cosine separation is NaN, with the most specific cause that applies."""
    causes = []
    for name, is_undefined in zip(layers, np.isnan(result.cosine_separation), strict=True):
        if not is_undefined:
            continue
        cause = dead_features(layers[name], options["feature_axis"])
        if not cause:
            cause = cause_in_array(layers[name], options, CKA())
        if not cause:
            cause = "its rows all point the same way, or no class has two samples"
        causes.append((name, cause))
    return causes
