"""Saves the held-out digits as pictures of several sizes, each named NUMBER-LABEL.png.

python examples/batch_inference/make_images.py runs/images
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows = np.loadtxt(Path(__file__).parents[1] / "digits" / "test.csv", int, delimiter=",", skiprows=1)
    for number, row in enumerate(rows):
        paper = (255 - row[:64].reshape(8, 8) * 255 // 16).astype(np.uint8)
        side = 32 + 8 * (number % 5)
        picture = Image.fromarray(paper).resize((side, side), Image.Resampling.NEAREST)
        picture.save(folder / f"{number:03}-{row[64]}.png")
    print(f"{len(rows)} pictures in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/images"))
