"""Pictures of the results. They need matplotlib, which the extra `plot` installs."""

from jaxsim._plot.envelope import envelope
from jaxsim._plot.heatmap import heatmap
from jaxsim._plot.profile import profile
from jaxsim._plot.series import series

__all__ = ["envelope", "heatmap", "profile", "series"]
