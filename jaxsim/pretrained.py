"""From pretrained models, each with its own tokeniser or preprocessing, to layers that can be compared."""

from jaxsim._pretrained.collect import collect
from jaxsim._pretrained.segments import common_segments

__all__ = ["collect", "common_segments"]
