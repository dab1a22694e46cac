"""The running loss as a module that holds its own state. Importing this file needs PyTorch."""

from typing import Any

import torch

from jaxsim._inputs.tensors import is_in_backward
from jaxsim._results import LayerSeries
from jaxsim._torch.loss import TorchLoss
from jaxsim._torch.saved import Outline, Saved, outline_of
from jaxsim._training.running import running_init, running_loss
from jaxsim._training.running_state import RunningState


class RunningLoss(torch.nn.Module):
    """`objectives.running_loss` as a module, which starts itself from its first batch and keeps its state.

    Make it an attribute of the model that you train. Its state is then in that model's `state_dict`, as one tensor of
    bytes, so a trainer saves and restores it with the weights. `to` and `bfloat16` leave the state in float32, and it
    follows the layers to their device. Batches may have any length: they are padded to a few sizes.

    In `eval()`, a call returns the loss that a training step would, and leaves the state as it is. That loss mostly
    describes the recent training batches. To score held-out batches alone, use `streaming.accumulate`.

    Args:
        group: A process group, such as `torch.distributed.group.WORLD`, over whose ranks the rows are pooled, as in
            `objectives.for_torch`. Without one, each rank keeps the moments of its own rows, and a checkpoint holds
            those of the rank that wrote it.
        **options: The options of `objectives.running_init`, such as `measure`, `reduce`, `pairs` and `repel`. They are
            checked at the first batch.

    Raises:
        TypeError: If `group` is not a process group that this rank is in.
    """

    def __init__(self, *, group: "torch.distributed.ProcessGroup | None" = None, **options: Any) -> None:
        super().__init__()
        self._options = options
        self._loss = TorchLoss(running_loss, has_aux=True, group=group)
        self._outline: Outline | None = None
        self._state: RunningState | None = None

    @torch.compiler.disable  # PyTorch's compiler cannot trace JAX.
    def forward(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        students: Any,
        teachers: Any,
        *,
        mask: torch.Tensor | None = None,
        sample_weight: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the loss at the running moments of this batch and the ones before it.

        Args:
            students: The student's layers: a list, tuple or mapping of tensors, or one tensor that stacks them.
            teachers: The teacher's layers, of the same samples.
            mask: The samples or positions that count, such as an attention mask.
            sample_weight: A non-negative weight for each sample, or under "tokens" for each position.

        Returns:
            A scalar tensor. While the first batches fill the moments it rises, since few rows give too high a score.

        Raises:
            RuntimeError: Inside `torch.nn.DataParallel`, whose copies of a module lose their state after each call;
                or in the backward pass, if the call is inside a checkpointed function.
            TypeError: As `running_init` does.
            ValueError: As `running_init` and `running_loss` do.
        """
        if getattr(self, "_is_replica", False):
            raise RuntimeError(
                "DataParallel would forget the state of a RunningLoss after each step. Call the loss outside the "
                "model's forward, or use DistributedDataParallel."
            )
        if self.training and is_in_backward():
            raise RuntimeError(
                "Checkpointing runs this RunningLoss a second time, when its state has moved on, so its gradient would "
                "be wrong. Call the loss outside the checkpointed function."
            )
        state = self._state
        if state is None:
            state = running_init(students, teachers, **self._options)
        loss, state = self._loss(state, students, teachers, mask=mask, sample_weight=sample_weight)
        if self.training:
            self._outline = self._outline or outline_of(students, teachers)
            self._state = state
        return loss

    @property
    def scores(self) -> LayerSeries | None:
        """The score of each pair at the running moments, or None before the first training batch."""
        if self._state is None:
            return None
        return self._state.scores

    def get_extra_state(self) -> torch.Tensor:
        """Write the state for `state_dict`.

        Returns:
            The bytes of a safetensors file, as a tensor.
        """
        first_shape = self._loss.padding.first_shapes.get(True)
        return Saved.of(self._state, self._outline, first_shape).to_bytes()

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Read the state for `load_state_dict`.

        Args:
            state: What `get_extra_state` returned.

        Raises:
            ValueError: If the state is damaged, has a later format, or was saved with options that do not fit these.
        """
        saved = Saved.from_bytes(state)
        self._state = saved.restored(self._options)
        self._outline = saved.outline
        # With the same padding, a resumed run rounds as the unbroken one does.
        self._loss.padding.first_shapes = {} if saved.first_shape is None else {True: saved.first_shape}

    def __getstate__(self) -> dict[str, Any]:
        """`torch.save` cannot write a `RunningState`, so a whole model is saved with the bytes in its place."""
        return super().__getstate__() | {"_state": self.get_extra_state()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        super().__setstate__(attributes)
        self.set_extra_state(attributes["_state"])
