"""What the states of streams and of running losses need when they meet other libraries' checkpoints."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


class Restorable:
    """A dataclass whose first field is static, and whose others hold arrays. One of those is `version`."""

    version: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Protocol 2 is the mark of `torch.save`. Everything else has used a later one since Python 3.
        if protocol <= 2:
            raise TypeError(
                f"torch.load would refuse to read a {type(self).__name__} back. Save the list "
                "[torch.from_dlpack(x) for x in jax.tree.leaves(state)], or use jaxsim.torch.RunningLoss."
            )
        return super().__reduce_ex__(protocol)

    @classmethod
    def register_with_flax(cls) -> None:
        """Let `flax.serialization` write and read the arrays, if the program uses Flax."""
        flax = sys.modules.get("flax.serialization")
        if flax is None:
            return
        _, *names = (field.name for field in dataclasses.fields(cls))  # pyright: ignore[reportArgumentType]

        def to_state_dict(state: Any) -> dict[str, Any]:
            return {name: flax.to_state_dict(getattr(state, name)) for name in names}

        def from_state_dict(state: Any, stored: dict[str, Any]) -> Any:
            restored = {name: flax.from_state_dict(getattr(state, name), stored[name], name) for name in names}
            return dataclasses.replace(state, **restored)

        flax.register_serialization_state(cls, to_state_dict, from_state_dict, override=True)


def require_own_dtypes(state: Restorable) -> None:
    """Refuse a state that was cast together with a model's weights."""
    dtypes = {x.dtype for x in jax.tree.leaves(state) if hasattr(x, "dtype")}
    is_rounded = any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)
    if is_rounded or not jnp.issubdtype(jnp.result_type(state.version), jnp.integer):
        raise ValueError(
            f"This state has been cast: it holds {', '.join(sorted(map(str, dtypes)))}. Its moments need float32, and "
            "its counters need integers. Keep it out of the tree that you cast."
        )


def require_own_widths(layers: Sequence[tuple[str, int]], stored_widths: Sequence[int]) -> None:
    """Refuse arrays that were restored into a state for other `layers`, each given by its description and width."""
    if len(layers) != len(stored_widths):
        raise ValueError(f"This state was saved for {len(stored_widths)} layers, but restored for {len(layers)}.")
    for (description, width), stored_width in zip(layers, stored_widths, strict=True):
        if width != stored_width:
            raise ValueError(
                f"This state was saved with {stored_width:,} features in {description}, but restored for {width:,}. "
                "Restore it into a state for the same layers."
            )
