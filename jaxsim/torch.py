"""The running loss as a PyTorch module, for trainers. It needs the extra `torch`, and `import jaxsim.torch`."""

from jaxsim._extras import requires_extra

with requires_extra("torch"):
    import torch as _torch  # noqa: F401

from jaxsim._torch.running import RunningLoss

__all__ = ["RunningLoss"]
