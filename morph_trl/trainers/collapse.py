"""DPO raises a margin, which also grows while both responses become less likely (Razin et al., 2024).

The probability then moves to text that is in neither response, and generation gets worse while the loss falls.
"""

from collections import deque
from statistics import fmean

_WINDOW = 8  # micro-batches
_MIN_NATS = 1.0  # for short responses
_MIN_SHARE = 0.25  # of the reference's negative log-likelihood, for long ones


class CollapseMonitor:
    """Compares the chosen responses' log-likelihood with the reference's."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._warned = False

    def observe(self, log_likelihood: float, log_ratio: float, has_sft_loss: bool) -> str | None:
        """Take a micro-batch's means. Returns a warning, the first time that the likelihood is collapsing."""
        self._recent.append((log_likelihood - log_ratio, log_likelihood))
        before, now = map(fmean, zip(*self._recent, strict=True))
        if self._warned or len(self._recent) < _WINDOW or not before - now > max(_MIN_NATS, -_MIN_SHARE * before):
            return None
        self._warned = True
        remedy = "Raise the weight of `sft` in `loss_weights`" if has_sft_loss else "Set `loss_type: [sigmoid, sft]`"
        return (
            f"The chosen responses' likelihood is collapsing: their log-probability fell from {before:.1f} to "
            f"{now:.1f}. Generation often gets worse then. {remedy}, or lower `learning_rate`."
        )
