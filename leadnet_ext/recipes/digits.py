"""scikit-learn's 1,797 handwritten digits, each inked in one of ten colours."""

import numpy as np
from matplotlib.colors import to_rgb
from sklearn.datasets import load_digits

COLOURS = ("red", "orange", "yellow", "lime", "teal", "cyan", "blue", "purple", "magenta", "pink")


def coloured_digits() -> dict[str, np.ndarray]:
    """``images``, uint8 ``[R, 8, 8, 3]``, with the names of each one's ``digit`` and ``colour``.

    The colour is independent of the digit, and varies a little from image to image. Each
    drawing is used once, so none can be in two splits.
    """
    digits, random = load_digits(), np.random.default_rng(0)
    colour = random.permutation(len(digits.images)) % len(COLOURS)
    ink = np.array([to_rgb(name) for name in COLOURS])[colour]
    ink = (ink + random.normal(0, 0.08, ink.shape)).clip(0, 1)
    images = digits.images[..., None] / 16 * ink[:, None, None] * 255
    return {
        "images": images.round().astype(np.uint8),
        "digit": digits.target.astype(str),
        "colour": np.array(COLOURS)[colour],
    }
