"""RMSNorm and a rotary embedding in NumPy. As a script, it saves inputs for each, here."""

import numpy as np


def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """x is (B, S, N, D), and cos and sin (1, S, 1, D). Channel i pairs with i + D/2."""
    first, second = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-second, first], axis=-1) * sin


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    # Only on the small rows does a wrong eps show.
    x = rng.normal(size=(256, 1024)) * np.logspace(-4, 1, 256)[:, None]
    np.savez("norm.npz", x=x, weight=1 + 0.1 * rng.normal(size=1024))
    angles = np.arange(256)[:, None] * 10000.0 ** -np.linspace(0, 1, 64, endpoint=False)
    angles = np.tile(angles, 2)[None, :, None]
    np.savez(
        "rope.npz", x=rng.normal(size=(1, 256, 8, 128)), cos=np.cos(angles), sin=np.sin(angles)
    )
