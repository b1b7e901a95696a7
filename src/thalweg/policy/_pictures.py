"""The picture of an episode for any environment: an overlay of frames, a grid, or plots."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from thalweg.errors import InputError
from thalweg.policy._replay import NoReplayError, evenly, frames, rendering
from thalweg.policy._task import Episode, Task, gymnasium

FRAMES = 12
_PNG = b"\x89PNG\r\n\x1a\n"
# Models bill by image area, and see no more detail in a larger picture.
_NARROWEST, _WIDEST = 480, 768
_COLUMNS, _LINE = 4, 19
_MOST_CURVES = 8
# The camera counts as moving if this fraction of the pixels, or of the columns, changes between
# frames.
_PIXELS, _SWEPT = 0.2, 0.7


def picture(task: Task, episode: Episode) -> bytes:
    """Return the task's picture of an episode as PNG bytes, or plots if it has no frames."""
    with rendering(task) as env:
        env.reset(seed=episode.seed)
        try:
            image = (task.evidence or _frames)(env, episode)
        except NoReplayError as reason:
            key = f"Actions and rewards by step; {reason}."
            return captioned(_plots(task.action_space, episode), facts(episode), key)
    if not isinstance(image, bytes) or not image.startswith(_PNG):
        raise InputError(f"evidence must return PNG bytes, got {image!r:.40}.")
    return image


def _frames(env: Any, episode: Episode) -> bytes:
    steps = evenly(episode, FRAMES)
    shots = list(frames(env, episode, steps))
    if camera_moves(shots):
        key = "Frames in reading order, each with its step."
        return captioned(_grid(shots, steps), facts(episode), key)
    key = f"{len(shots)} frames overlaid; later ones are more opaque."
    return captioned(overlay(shots), facts(episode), key)


def facts(episode: Episode, total: str = "return {:.4g}") -> str:
    """Return a neutral caption for an episode, since a terminated episode may be a crash.

    Example:
        >>> facts(Episode(3, [0, 0], [-200.0, -15.0], terminated=True))
        'Seed 3: return -215, 2 steps, terminated.'
    """
    end = "terminated" if episode.terminated else "truncated"
    steps = f"{len(episode.actions)} step{'' if len(episode.actions) == 1 else 's'}"
    return f"Seed {episode.seed}: {total.format(episode.total)}, {steps}, {end}."


def _differs(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    # any(axis=2) is slow over so short an axis.
    changed = one != other
    return changed[..., 0] | changed[..., 1] | changed[..., 2]


def camera_moves(shots: Sequence[np.ndarray]) -> bool:
    """Whether the background changes, so that an overlay would be a smear."""
    if len({shot.shape for shot in shots}) > 1:
        return True
    masks = map(_differs, shots, shots[1:])
    return any(mask.mean() > _PIXELS or mask.any(axis=0).mean() > _SWEPT for mask in masks)


def overlay(shots: Sequence[np.ndarray]) -> Image.Image:
    """Blend into the first frame the pixels of each later one that differ from it and the last."""
    canvas = shots[0].copy()
    for number in range(1, len(shots)):
        shot, weight = shots[number], 0.25 + 0.75 * number / (len(shots) - 1)
        moved = np.nonzero(_differs(shot, shots[0]) & _differs(shot, shots[number - 1]))
        canvas[moved] = np.rint((1 - weight) * canvas[moved] + weight * shot[moved])
    return Image.fromarray(canvas)


def _grid(shots: Sequence[np.ndarray], steps: Sequence[int]) -> Image.Image:
    width = _WIDEST // _COLUMNS
    height = max(2 * _LINE, min(2 * width, width * shots[0].shape[0] // shots[0].shape[1]))
    sheet = Image.new("RGB", (_WIDEST, -(-len(shots) // _COLUMNS) * height), "white")
    draw = ImageDraw.Draw(sheet)
    for number, (shot, step) in enumerate(zip(shots, steps, strict=True)):
        left, top = number % _COLUMNS * width, number // _COLUMNS * height
        sheet.paste(Image.fromarray(shot).resize((width - 2, height - 2)), (left + 1, top + 1))
        draw.text((left + 4, top + 2), str(step), "white", _font(), stroke_width=2, stroke_fill=0)
    return sheet


def _plots(space: Any, episode: Episode) -> Image.Image:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), dpi=100, layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    steps, spaces = np.arange(1, len(episode.actions) + 1), gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        above.plot(steps, episode.actions, ".")
        above.locator_params(axis="y", integer=True)
    elif space.is_np_flattenable:
        flat = np.array([spaces.flatten(space, action) for action in episode.actions], float)
        for number, part in enumerate(flat.T[:_MOST_CURVES]):
            above.plot(steps, part, ".-", markersize=2, label=str(number))
        above.legend(ncols=_MOST_CURVES, fontsize=7, loc="lower center", bbox_to_anchor=(0.5, 1))
    below.plot(steps, episode.rewards, ".-", markersize=2)
    above.set_ylabel("action")
    below.set(xlabel="step", ylabel="reward")
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer).convert("RGB")


def _font() -> Any:
    return ImageFont.load_default(14)


def fitted(image: Image.Image, least: int, most: int) -> Image.Image:
    """Return an image whose longer side lies in a range."""
    longer = max(image.size)
    if least <= longer <= most:
        return image
    factor = min(max(longer, least), most) / longer
    size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
    return image.resize(size, Image.Resampling.NEAREST if factor > 1 else Image.Resampling.BOX)


def captioned(image: Image.Image, *sentences: str) -> bytes:
    """Return an image under some lines of text, as PNG bytes."""
    image = fitted(image, _NARROWEST // 2, _WIDEST)
    width = max(image.width, _NARROWEST)
    lines = [line for sentence in sentences for line in textwrap.wrap(sentence, width // 7)]
    top = _LINE * len(lines) + 8
    sheet = Image.new("RGB", (width, top + image.height), "white")
    sheet.paste(image, ((width - image.width) // 2, top))
    draw, font = ImageDraw.Draw(sheet), _font()
    for number, line in enumerate(lines):
        draw.text((6, 4 + _LINE * number), line, "black", font)
    sheet.save(buffer := io.BytesIO(), "PNG", compress_level=3)
    return buffer.getvalue()
