"""Random inputs that resemble real ones: speech, print and photographs."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

WORDS = (
    "the old mill stands beside a river where herons wait for fish and children throw stones "
    "order number 5831 was shipped on Monday with three boxes of paper to the school in town"
).split()
PHONEMES = "ðɪ ˈoʊld mˈɪl stˈændz bᵻsˈaɪd ɐ ɹˈɪvɚ wˌɛɹ hˈɛɹənz wˈeɪt fɔːɹ fˈɪʃ".split()


class Draw:
    """A seeded source of sizes and tensors."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def size(self, least: int, most: int, step: int = 1) -> int:
        """A multiple of `step` within the bounds."""
        return step * int(self.rng.integers(-(-least // step), most // step + 1))

    def normal(self, deviation: float, *shape: int) -> Array:
        return deviation * self.rng.standard_normal(shape, np.float32)

    def text(self, least: int, most: int, words: list[str] = WORDS) -> str:
        return " ".join(self.rng.choice(words, self.size(least, most)))

    def speech(self, batch: int, samples: int, rate: int = 16000) -> Array:
        """`[batch, samples]`: a buzz whose pitch wavers and whose loudness pulses, over a hiss."""
        seconds = np.arange(samples) / rate
        cycles = self.rng.uniform(90, 220, (batch, 1)) * (seconds + 0.01 * np.sin(9 * seconds))
        buzz = sum(np.sin(2 * np.pi * n * cycles) / (1 + abs(n - 4)) for n in range(1, 13))
        sound = 0.1 * buzz * (1.2 + np.cos(22 * seconds)) + self.normal(0.004, batch, samples)
        return np.asarray(sound, np.float32)

    def print(self, batch: int, height: int, width: int, points: int) -> Array:
        """`[batch, 3, height, width]` from -1 to 1: lines of dark words on white."""
        from PIL import Image, ImageDraw

        sheets = []
        for _ in range(batch):
            sheet = Image.new("L", (width, height), 240)
            lines = [self.text(3, 12) for _ in range(1 + height // (2 * points))]
            pen = ImageDraw.Draw(sheet)
            pen.multiline_text((4, 4), "\n".join(lines), 25, spacing=points, font_size=points)
            sheets.append([np.asarray(sheet, np.float32) / 127.5 - 1] * 3)
        return np.array(sheets)

    def photograph(self, batch: int, height: int, width: int) -> Array:
        """`[batch, 3, height, width]` from 0 to 1: coloured boxes that overlap, with grain."""
        images = np.full((batch, 3, height, width), 0.5, np.float32)
        for image in images:
            for _ in range(14):
                top, bottom = np.sort(self.rng.integers(0, height, 2))
                left, right = np.sort(self.rng.integers(0, width, 2))
                image[:, top:bottom, left:right] = self.rng.random((3, 1, 1))
        return np.asarray((images + self.normal(0.02, *images.shape)).clip(0, 1))
