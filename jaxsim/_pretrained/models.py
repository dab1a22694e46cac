"""Finds a model and its tokeniser or image processor, and holds the weights only while they are needed."""

import gc
import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from jaxsim._hardware import share_with_pytorch
from jaxsim._inputs.names import listed


@dataclass(frozen=True)
class Model:
    """A model that is ready to be loaded.

    Attributes:
        name: Its hub name or folder, or for the user's own module, what messages call it.
        config: Its configuration.
        preprocessor: Its tokeniser or its image processor.
        module: The user's own module, or None for a model that is given by name.
    """

    name: str
    config: Any
    preprocessor: Any
    module: Any = None

    @staticmethod
    def of(model: Any, reads_texts: bool) -> "Model":
        """Check one of the user's models, and fetch all but its weights."""
        if isinstance(model, str | os.PathLike):
            return _named(os.fspath(model), reads_texts)
        if not (isinstance(model, tuple | list) and len(model) == 2 and hasattr(model[0], "base_model")):
            raise TypeError(
                "A model must be a hub name, a folder, or a pair of a transformers model and its tokeniser or image "
                f"processor, but got a {type(model).__name__}. Give each model as an argument of its own. For "
                "other modules, use capture.collect."
            )
        module, preprocessor = model
        name = module.config.name_or_path or type(module).__name__
        # A processor of both kinds holds one of each.
        preprocessor = getattr(preprocessor, "tokenizer" if reads_texts else "image_processor", preprocessor)
        if isinstance(preprocessor, transformers.PreTrainedTokenizerBase) != reads_texts:
            needed = "a tokeniser for texts" if reads_texts else "an image processor for images"
            raise TypeError(f"{name} needs {needed}, but comes with a {type(preprocessor).__name__}.")
        return Model(name, module.config, preprocessor, module)


def _named(name: str, reads_texts: bool) -> Model:
    path = Path(name)
    if path.is_file():
        raise ValueError(f"{name} is a file. A model is a hub name, or a folder that save_pretrained wrote.")
    if path.is_dir():
        cause = "it is not a model that transformers can load without running its code"
    else:
        cause = (
            "it is no folder, and the Hugging Face hub gave no model of that name that runs without remote code. "
            "Check the name and the network, and log in for a gated model"
        )
    # Without a network, the hub would report each of its attempts before the error.
    with _loading(name, cause, silenced="huggingface_hub"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)

    if not reads_texts:
        with _loading(name, "it has no image processor that loads, so it may not be a model of images"):
            return Model(name, config, transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False))
    with _loading(name, "it has no tokeniser that loads, so it may not be a model of texts"):
        tokeniser = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where the files are missing, transformers makes up a tokeniser of special tokens alone.
    if len(tokeniser) <= len(tokeniser.all_special_ids):
        raise ValueError(f"{name} has no tokeniser. Save one there with the tokeniser's save_pretrained.")
    return Model(name, config, tokeniser)


@contextmanager
def _loading(name: str, cause: str, silenced: str = "transformers") -> Iterator[None]:
    """Turn a failure into one line with its likely `cause`. A library's warnings, as of unused heads, are silenced."""
    logger = logging.getLogger(silenced)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:  # The readers of the hub and of each file format have errors of their own.
        detail = str(error).strip().partition("\n")[0]
        raise OSError(f"Cannot load {name}: {cause}. ({detail})") from error
    finally:
        logger.setLevel(level)


@contextmanager
def in_evaluation(model: Model, reads_texts: bool) -> Iterator[Any]:
    """Yield the part of the model that reads the inputs, in evaluation mode. The user's module gets its modes back."""
    module = _loaded(model, reads_texts) if model.module is None else _encoder_of(model.module, reads_texts)
    if module.device.type == "cuda":
        share_with_pytorch(module.device.index)
    argument = "input_ids" if reads_texts else "pixel_values"
    if argument not in inspect.signature(module.forward).parameters:
        kind = "texts" if reads_texts else "images"
        raise ValueError(f"{model.name} takes no {argument}, so it does not read {kind}.")

    modes = [(part, part.training) for part in module.modules()]
    mask_ratio = getattr(module.config, "mask_ratio", None)
    try:
        if mask_ratio:  # A masked autoencoder would drop most patches at random.
            module.config.mask_ratio = 0.0
        yield module.eval()
    finally:
        if mask_ratio:
            module.config.mask_ratio = mask_ratio
        for part, was_training in modes:
            part.training = was_training


def release_memory() -> None:
    """Free a model that nothing refers to any more, so that the next one, or JAX, can have its memory."""
    gc.collect()
    torch.cuda.empty_cache()


def _loaded(model: Model, reads_texts: bool) -> Any:
    """Load the weights: on an accelerator as they are stored, and on a CPU in float32."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    dtype = "auto" if accelerator else torch.float32
    with _loading(model.name, "its weights could not be read"):
        module, report = transformers.AutoModel.from_pretrained(
            model.name, trust_remote_code=False, output_loading_info=True, dtype=dtype
        )

    encoder = _encoder_of(module, reads_texts)
    if any(name.startswith("pooler.") for name in report["missing_keys"]):  # Only some checkpoints have one.
        module.pooler = None
    in_use = set(encoder.parameters())
    missing = [
        name
        for name, weight in module.named_parameters()
        if name in report["missing_keys"] and weight in in_use and not name.endswith("mask_token")
    ]
    if missing:
        raise ValueError(
            f"{model.name} has no weights for {listed(missing, at_most=3)}, which would be random. Load the model with "
            "its own class, and pass it as a pair with its tokeniser or image processor."
        )
    return encoder.to(accelerator or "cpu")


def _encoder_of(module: Any, reads_texts: bool) -> Any:
    """Return the model without its head, its decoder, or its tower for the other kind of input."""
    module = module.base_model
    if hasattr(module, "encoder") and hasattr(module, "decoder"):
        return module.get_encoder()
    return getattr(module, "text_model" if reads_texts else "vision_model", module)
