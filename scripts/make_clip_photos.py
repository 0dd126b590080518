"""Writes the photos that the video recipes film, from the samples that scikit-image ships.

python scripts/make_clip_photos.py
"""

from pathlib import Path

from PIL import Image, ImageOps
from skimage import data

TARGET = Path(__file__).parent.parent / "src/unpause/recipes/clips/photos"
SHORTER_SIDE = 300
SPLITS = {
    "train": ["astronaut", "brick", "gravel", "immunohistochemistry", "rocket"],
    "val": ["camera"],
    "test": ["chelsea", "coffee"],
}


def main() -> None:
    for split, names in SPLITS.items():
        (TARGET / split).mkdir(parents=True, exist_ok=True)
        for name in names:
            photo = Image.fromarray(getattr(data, name)())
            photo = ImageOps.cover(photo, (SHORTER_SIDE, SHORTER_SIDE), Image.Resampling.LANCZOS)
            photo.save(TARGET / split / f"{name}.jpg", quality=90)


if __name__ == "__main__":
    main()
