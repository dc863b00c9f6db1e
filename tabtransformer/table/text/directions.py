"""The principal directions of some texts' vectors, and their stored form."""

import base64
from collections.abc import Callable

import numpy as np

DIRECTIONS = 48
SPARE_DIRECTIONS, ITERATIONS = 16, 5

Product = Callable[[np.ndarray], np.ndarray]


def principal_directions(times: Product, transposed: Product, weights: np.ndarray) -> np.ndarray:
    """Return (width, directions), strongest first, by subspace iteration.

    `times` and `transposed` multiply by the (texts, width) matrix and by its transpose.
    """
    shares = (weights / weights.sum())[:, None]

    def covariance_times(basis: np.ndarray) -> np.ndarray:
        scores = times(basis)
        return transposed(shares * (scores - (shares * scores).sum(axis=0)))

    start = np.random.RandomState(0).randn(len(weights), DIRECTIONS + SPARE_DIRECTIONS)
    product = transposed(shares * start)
    for _ in range(ITERATIONS):
        basis = np.linalg.qr(product)[0]
        product = covariance_times(basis)
    variances, rotation = np.linalg.eigh(basis.T @ product)
    count = min(DIRECTIONS, int((variances > 1e-6).sum()))
    directions = basis @ rotation[:, ::-1][:, :count]
    return directions * np.sign(directions[np.abs(directions).argmax(axis=0), range(count)])


def packed(matrix: np.ndarray) -> str:
    return base64.b64encode(matrix.astype("<f2").tobytes()).decode()


def unpacked(text: str, rows: int) -> np.ndarray:
    flat = np.frombuffer(base64.b64decode(text), "<f2")
    return flat.reshape(rows, len(flat) // max(rows, 1)).astype(np.float64)
