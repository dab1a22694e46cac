"""The losses that are added to the task loss, and the settings in which they meet."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from benchmarks.distillation.teacher import TEACHER_WIDTH
from jaxsim import objectives


@dataclass(frozen=True)
class Method:
    """A loss, with the student that it trains and what it is shown of the teacher.

    Attributes:
        loss: "nothing", a baseline ("probabilities", "projection" or "squared error"), or "alignment" or "running".
        measure: The measure of those last two.
        pairs: How many of the student's blocks are taught, counted from the last.
        whitening: The power of its spread by which each of the teacher's principal components is divided.
        width: The student's width.
        truncated: Whether a projection aims only at as many principal components as the squared error does.
        size_penalty: The fixed weight of the mean square of the student's layers, which is added too.
        mutual: Whether a second student of the same size takes the teacher's place, and is taught in turn.
    """

    loss: str
    measure: str | None = None
    pairs: int = 1
    whitening: float = 0
    width: int = 128
    truncated: bool = False
    size_penalty: float = 0
    mutual: bool = False

    @property
    def target_width(self):
        if self.loss == "squared error" or self.truncated or self.mutual:
            return self.width
        return TEACHER_WIDTH

    def targets(self, layers, spreads):
        """Return the teacher's layers as this method sees them, each scaled so that its mean variance is 1."""
        targets = []
        for layer, spread in zip(layers, spreads[:, : self.target_width], strict=True):
            factors = spread**-self.whitening
            factors /= jnp.sqrt(jnp.mean((factors * spread) ** 2))
            targets.append(layer[..., : self.target_width] * factors[None, None])
        return targets

    def init(self, student, targets):
        """Return the state of the loss, if it has one."""
        if self.loss != "running":
            return None
        taught = slice(-self.pairs, None)
        return objectives.running_init(student.layers[taught], targets[taught], measure=self.measure, reduce="tokens")

    def apply(self, state, student, targets, teacher_logits):
        """Return the loss and its next state. The library's losses have their default settings, and get no mask."""
        taught = slice(-self.pairs, None)
        layers = student.layers[taught]
        targets = targets[taught]
        if self.loss == "nothing":
            return 0.0, state
        if self.loss == "probabilities":
            return optax.softmax_cross_entropy(student.logits, jax.nn.softmax(teacher_logits)).mean(), state
        if self.loss == "alignment":
            return objectives.alignment_loss(layers, targets, measure=self.measure, reduce="tokens"), state
        if self.loss == "running":
            return objectives.running_loss(state, layers, targets)

        if self.loss == "projection":
            layers = student.projections
        if self.mutual:
            # Both students could lower a squared error by shrinking, so each is given a target of a fixed size.
            targets = [jax.nn.standardize(target) for target in targets]
        # The baselines leave out the teacher's huge first token by hand.
        errors = [jnp.mean((layer - target)[:, 1:] ** 2) for layer, target in zip(layers, targets, strict=True)]
        return sum(errors) / len(errors), state


SETTINGS = {
    "one pair": {
        "nothing": Method("nothing"),
        "probabilities": Method("probabilities"),
        "projection": Method("projection"),
        "projection to components": Method("projection", truncated=True),
        "principal components": Method("squared error"),
        "alignment cka": Method("alignment", "cka"),
        "alignment nbs": Method("alignment", "nbs"),
        "running cka": Method("running", "cka"),
        "running nbs": Method("running", "nbs"),
    },
    "two pairs": {
        "projection": Method("projection", pairs=2),
        "projection to components": Method("projection", pairs=2, truncated=True),
        "principal components": Method("squared error", pairs=2),
        "running nbs": Method("running", "nbs", pairs=2),
    },
    "size penalty": {
        "nothing": Method("nothing", pairs=2, size_penalty=1 / 16),
        "probabilities": Method("probabilities", pairs=2, size_penalty=1 / 16),
        "projection": Method("projection", pairs=2, size_penalty=1 / 16),
        "projection to components": Method("projection", pairs=2, truncated=True, size_penalty=1 / 16),
        "running nbs": Method("running", "nbs", pairs=2, size_penalty=1 / 16),
    },
    "half-whitened": {
        "projection": Method("projection", whitening=0.5),
        "principal components": Method("squared error", whitening=0.5),
        "running nbs": Method("running", "nbs", whitening=0.5),
    },
    "whitened": {
        "principal components": Method("squared error", whitening=1),
        "running ridge_cca": Method("running", "ridge_cca"),
    },
    "narrow student": {
        "nothing": Method("nothing", width=32),
        "probabilities": Method("probabilities", width=32),
        "projection": Method("projection", width=32),
        "principal components": Method("squared error", width=32),
        "running nbs": Method("running", "nbs", width=32),
    },
    "two students": {
        "nothing": Method("nothing", mutual=True),
        "probabilities": Method("probabilities", mutual=True),
        "projection": Method("projection", mutual=True),
        "squared error": Method("squared error", mutual=True),
        "running nbs": Method("running", "nbs", mutual=True),
    },
}
