"""The chance of each next letter along an example, as one strip for each predictor."""

from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from unpause.recipes.regbench.automata import SEPARATOR, VOCABULARY

CELL = 13
SHOWN = 50
"""Positions shown at each end of the example: little has been seen at its start, and much at its end."""
PAPER, INK, GRID = "#ffffff", "#1e293b", "#eef2f7"
ALLOWED, FORBIDDEN = (29, 111, 214), (224, 49, 49)


def draw_predictions(text: str, panels: Mapping[str, Tensor]) -> Image.Image:
    """Each panel is (length, vocabulary). The first is the truth, and decides which cells are blue and which red."""
    truth = next(iter(panels.values())).tolist()
    tokens = [token for token in range(len(VOCABULARY)) if any(row[token] for row in truth)]
    start, end = list(range(len(text)))[:SHOWN], list(range(SHOWN, len(text)))[-SHOWN:]
    columns = {**dict(enumerate(start, 3)), **dict(enumerate(end, SHOWN + 6))}
    panel_rows = len(tokens) + 4
    image = Image.new("RGB", ((2 * SHOWN + 8) * CELL, (len(panels) * panel_rows + 4) * CELL), PAPER)
    draw = ImageDraw.Draw(image, "RGBA")

    def write(column: float, row: float, words: str, size: int = 12, anchor: str = "mm") -> None:
        draw.text(((column + 0.5) * CELL, (row + 0.5) * CELL), words, INK, ImageFont.load_default(size), anchor)

    write(2.5, 1, "The chance of each next letter at the start of an example: blue if allowed, red if not", 15, "lm")
    write(SHOWN + 5.5, 1, f"... and at its end, after {len(text)} characters", 15, "lm")
    for index, (title, probabilities) in enumerate(panels.items()):
        top = 6 + index * panel_rows
        chances = probabilities.tolist()
        write(2.5, top - 2.6, title, 15, "lm")
        for column, position in columns.items():
            write(column, top - 1.3, text[position], size=14 if text[position] == SEPARATOR else 12)
        for row, token in enumerate(tokens, top):
            write(1.7, row, VOCABULARY[token])
            for column, position in columns.items():
                cell = [column * CELL, row * CELL, (column + 1) * CELL - 2, (row + 1) * CELL - 2]
                colour = ALLOWED if truth[position][token] else FORBIDDEN
                draw.rectangle(cell, GRID)
                draw.rectangle(cell, (*colour, round(255 * chances[position][token])))
    return image
