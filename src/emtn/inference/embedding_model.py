"""A linear model of the lesion embedding: an etiology probe and an out-of-distribution score."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class EmbeddingModel:
    """Probabilistic PCA of the calibration patients' embeddings, of length F, and a probe."""

    mean: list[float]  # [F]
    components: list[list[float]]  # [K, F], orthonormal
    variances: list[float]  # [K + 1]: of each component, then of the residual per dimension
    probe: list[float]  # [F]: etiology log-odds per unit of the centered embedding
    max_distance: float | None = None  # of `compute_distance`; above it no etiology is named

    def compute_log_odds(self, embedding: np.ndarray) -> float:
        """Return the probe's log-odds of COVID-19 for `embedding` `[F]`, without an intercept."""
        return float((embedding - self.mean) @ self.probe)

    def compute_distance(self, embedding: np.ndarray) -> float:
        """Return the Mahalanobis distance of `embedding` `[F]` per dimension: typically about 1."""
        centered = embedding - self.mean
        squared_scores = np.square(self.components @ centered)
        residual = centered @ centered - squared_scores.sum()
        total = (np.append(squared_scores, residual) / self.variances).sum()
        return float(np.sqrt(total / len(centered)))
