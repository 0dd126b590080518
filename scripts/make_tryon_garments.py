"""Writes the sheets of garments that the try-on recipes dress their figures in.

    python scripts/make_tryon_garments.py FOLDER

FOLDER holds Fashion-MNIST's four IDX files. Debian's dataset-fashion-mnist puts them in
/usr/share/datasets/fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

TARGET = Path(__file__).parent.parent / "src/unpause/recipes/tryon/garments"
TOPS = [0, 2, 4, 6]  # T-shirt, pullover, coat, shirt
SIDE = 28
COLUMNS = 32


def read_tops(folder: Path, prefix: str) -> np.ndarray:
    images = np.frombuffer(gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), "u1", offset=16)
    labels = np.frombuffer(gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes()), "u1", offset=8)
    return images.reshape(-1, SIDE, SIDE)[np.isin(labels, TOPS)]


def write_sheet(tops: np.ndarray, split: str) -> None:
    sheet = tops.reshape(-1, COLUMNS, SIDE, SIDE).swapaxes(1, 2).reshape(-1, COLUMNS * SIDE)
    Image.fromarray(sheet).save(TARGET / f"{split}.png", optimize=True)


def main(folder: Path) -> None:
    TARGET.mkdir(parents=True, exist_ok=True)
    train, test = read_tops(folder, "train"), read_tops(folder, "t10k")
    write_sheet(train[:768], "train")
    write_sheet(train[768:832], "val")
    write_sheet(test[:128], "test")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
