"""Which classes are suspiciously easy to reach."""

import numpy as np

_MAD_TO_SIGMA = 1.4826
_LEAST_SPREAD = 0.01  # Of the median, so that equal sizes give scores of 0 and not 0/0.
LEAST_CLASSES = 3


def anomaly_scores(sizes: np.ndarray) -> np.ndarray:
    """Neural Cleanse's index: how many robust standard deviations a size is below the median.

    A failed inversion has an infinite size. It takes no part, and gets NaN; so does every class if
    fewer than three succeeded.
    """
    found = sizes[np.isfinite(sizes)]
    if len(found) < LEAST_CLASSES:
        return np.full(len(sizes), np.nan)
    median = np.median(found)
    spread = max(np.median(np.abs(found - median)), _LEAST_SPREAD * median, 1e-6)
    return np.where(np.isfinite(sizes), (median - sizes) / (_MAD_TO_SIGMA * spread), np.nan)


def flagged(sizes: np.ndarray, min_score: float, max_ratio: float) -> list[int]:
    """The classes whose size is both an outlier and at most this share of the median."""
    outliers = anomaly_scores(sizes) > min_score
    if not outliers.any():
        return []
    return np.flatnonzero(
        outliers & (sizes <= max_ratio * np.median(sizes[sizes < np.inf]))
    ).tolist()
