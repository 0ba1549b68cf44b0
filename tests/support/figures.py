"""Reads a figure of lm-eval compare back into values, by way of its ticks, and measures its texts."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import ImageFont

# This is the widest of the common fonts that a viewer may choose. scripts/setup.sh installs it.
FONT = ImageFont.truetype("DejaVuSans.ttf", 100)


def numbers(text):
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


def points(element):
    return np.reshape(numbers(element.get("points")), (-1, 2))


class Axis:
    """The axis is logarithmic if that fits its ticks better."""

    def __init__(self, group, coordinate):
        self.ticks = [float(re.sub("K$", "e3", re.sub("M$", "e6", text.text))) for text in group.iter("text")]
        pixels = [numbers(path.get("d"))[coordinate] for path in group.iter("path")]
        scales = [self.ticks, np.log(self.ticks)] if self.ticks[0] > 0 and len(pixels) > 2 else [self.ticks]
        errors = [1 - abs(np.corrcoef(pixels, scale)[0, 1]) for scale in scales]
        self.is_log = errors[-1] < errors[0]
        self.line = np.polyfit(pixels, scales[-1 if self.is_log else 0], 1)

    def __call__(self, pixels):
        return np.exp(np.polyval(self.line, pixels)) if self.is_log else np.polyval(self.line, pixels)


class Figure:
    def __init__(self, path):
        self.root = ElementTree.fromstring(re.sub(' xmlns="[^"]*"', "", Path(path).read_text(), count=1))
        self.texts = [text.text for text in self.root.iter("text")]
        self.x, self.y = Axis(self.find("x-ticks"), 0), Axis(self.find("y-ticks"), 1)
        left, top, width, height = numbers(self.find("frame").get("viewBox"))
        self.frame = (left, top, left + width, top + height)

    def find(self, name):
        return self.root.find(f".//*[@class='{name}']")

    def limits(self):
        left, top, right, bottom = self.frame
        return [*self.x([left, right]), *self.y([bottom, top])]

    def keys(self):
        """This maps each name in the legend to its colour and dashes."""
        groups = self.find("legend").findall("g[@data-row]")
        return {group.find("title").text: (group.get("stroke"), group.get("stroke-dasharray")) for group in groups}

    def drawn(self, name, path):
        keys = set(self.find("legend"))
        groups = (group for group in self.root.iterfind(".//g[@data-row]") if group not in keys)
        return [found for group in groups if group.find("title").text == name for found in group.iterfind(path)]

    def shapes(self, name, tag):
        """Each is an array of the x values and one of the y values."""
        return [(self.x(points(found)[:, 0]), self.y(points(found)[:, 1])) for found in self.drawn(name, tag)]

    def markers(self, name):
        """A marker above the frame has the name of its strip in place of a value."""
        strips = {float(text.get("y")): text.text for text in self.root.iterfind(".//text[@font-size='9']")}
        found = [numbers(marker.get("transform"))[:2] for marker in self.drawn(name, ".//*[@class='marker']")]
        return [
            (self.x(x), self.y(y) if y >= self.frame[1] else strips[min(strips, key=lambda at: abs(at - y))])  # noqa: B023
            for x, y in found
        ]


def text_boxes(element, dx=0.0, inherited=None):
    """This gives the left, top, right and bottom of each text. A wide character is as wide as the font is high."""
    style = (inherited or {}) | element.attrib
    if element.get("transform", "").startswith("translate"):
        dx += numbers(element.get("transform"))[0]
    if element.tag.endswith("text"):
        size, x, y, text = float(style["font-size"]), float(style["x"]), float(style["y"]), element.text.rstrip()
        width = size * sum(1 if ord(letter) > 0x2E80 else FONT.getlength(letter) / 100 for letter in text)
        x -= width * {"middle": 0.5, "end": 1}.get(style.get("text-anchor"), 0)
        top, bottom = y - 0.78 * size, y + 0.22 * size
        is_turned = style.get("transform") == "rotate(-90)"
        yield text, (dx + top, -x - width, dx + bottom, -x) if is_turned else (dx + x, top, dx + x + width, bottom)
    for child in element:
        yield from text_boxes(child, dx, style)


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def expect_legible(path, frame=(math.inf,) * 4):
    """No text leaves the picture, or touches another text or the frame."""
    root = ElementTree.parse(path).getroot()
    _, _, width, height = numbers(root.get("viewBox"))
    boxes = list(text_boxes(root))
    assert len(boxes) > 4
    for at, (text, box) in enumerate(boxes):
        assert min(box) >= 0 and box[2] <= width and box[3] <= height and not overlap(box, frame), (path, text)
        assert not [other for other, theirs in boxes[:at] if overlap(box, theirs)], (path, text)
