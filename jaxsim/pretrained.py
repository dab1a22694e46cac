"""Tools for comparing pretrained models, each with its own tokeniser."""

from jaxsim._pretrained.segments import common_segments

__all__ = ["common_segments"]
