"""Draws envs.png, the picture that opens the README: `python docs/pictures.py`.

It needs the packages of requirements-dev.txt, and no display.
"""

from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

import envloom

SIZE, GAP, CAPTION, COLUMNS = 240, 8, 30, 5  # in pixels, but for the last
CAMERA = {"width": 480, "height": 480}

# Each env, the random steps to take before its picture, and its constructor's arguments.
ENVS: list[tuple[str, int, dict[str, Any]]] = [
    ("Ant-v5", 12, CAMERA),
    ("CarRacing-v3", 30, {}),
    ("MiniGrid-DoorKey-8x8-v0", 0, {}),
    ("FrozenLake-v1", 0, {}),
    ("Walker2d-v5", 8, CAMERA),
    ("LunarLander-v3", 45, {"render_mode": "rgb_array"}),
    ("Taxi-v4", 0, {}),
    ("HalfCheetah-v5", 10, CAMERA),
    ("CartPole-v1", 10, {}),
    ("MiniGrid-LavaCrossingS9N2-v0", 0, {}),
]


def tile(name: str, steps: int, env_kwargs: dict[str, Any]) -> Image.Image:
    """The middle of the env's picture, with its name below and rounded corners."""
    with envloom.make(name, seed=1, env_kwargs=env_kwargs, backend="process") as env:
        env.reset()
        for _ in range(steps):
            env.step(env.sample_action())
        frame = Image.fromarray(env.render())
    card = Image.new("RGB", (SIZE, SIZE + CAPTION), "#24292f")
    card.paste(ImageOps.fit(frame, (SIZE, SIZE), Image.Resampling.LANCZOS))
    middle = (SIZE / 2, SIZE + CAPTION / 2)
    ImageDraw.Draw(card).text(middle, name, "white", ImageFont.load_default(15), anchor="mm")
    mask = Image.new("L", card.size)
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, card.width - 1, card.height - 1), 8, fill=255)
    card.putalpha(mask)
    return card


def main() -> None:
    across, down = SIZE + GAP, SIZE + CAPTION + GAP
    sheet = Image.new("RGBA", (COLUMNS * across - GAP, len(ENVS) // COLUMNS * down - GAP))
    for index, env in enumerate(ENVS):
        row, column = divmod(index, COLUMNS)
        sheet.paste(tile(*env), (column * across, row * down))
    sheet.save(Path(__file__).with_name("envs.png"), optimize=True)


if __name__ == "__main__":
    main()
