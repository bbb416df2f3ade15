"""Read a line of text with a PaddleOCR recogniser on OpenVINO, on a machine without Paddle.

    pip install '.[openvino]' pillow pyyaml    # in a clone
    opforge convert PP-OCRv5_mobile_rec rec.xml
    python examples/ocr.py rec.xml PP-OCRv5_mobile_rec/inference.yml --text "Hello, world"
    python examples/ocr.py rec.xml PP-OCRv5_mobile_rec/inference.yml --image line.png

Once the model is converted, opforge is not needed either.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path

# Importing OpenVINO sends a usage event unless this is set.
os.environ["CI"] = "true"

try:
    import numpy as np
    import openvino
    import yaml
    from PIL import Image, ImageDraw, ImageFont, ImageOps
except ModuleNotFoundError as error:
    sys.exit(f"error: {error.name} is not installed: pip install openvino pillow pyyaml")

MARGIN = 8
# A line may be this many times as wide as it is high. Attention needs memory for the square of the width.
MAX_ASPECT = 400


def render(text: str) -> Image.Image:
    font = ImageFont.load_default(size=40)
    ascent, descent = font.getmetrics()
    image = Image.new("RGB", (round(font.getlength(text)) + 2 * MARGIN, ascent + descent + MARGIN), "white")
    ImageDraw.Draw(image).text((MARGIN, MARGIN // 2), text, fill="black", font=font)
    return image


def open_image(path: Path) -> Image.Image:
    """The image upright, with white behind whatever is transparent."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_configuration(path: Path) -> tuple[list[str], int, int]:
    """The text of each class, and the height and the width that the model was trained on."""
    try:
        configuration = yaml.safe_load(path.read_bytes())
        characters = configuration["PostProcess"]["character_dict"]
        steps = {name: step[name] for step in configuration["PreProcess"]["transform_ops"] for name in step}
        _, height, width = steps["RecResizeImg"]["image_shape"]
    except (yaml.YAMLError, KeyError, TypeError):
        raise ValueError(f"{path} is not the inference.yml of a PaddleOCR recogniser") from None
    # Class 0 is the blank of CTC, and the last class is a space.
    return ["", *map(str, characters), " "], height, width


def as_input(image: Image.Image, height: int, least_width: int) -> np.ndarray:
    """[1, 3, height, width] in BGR order, scaled to [-1, 1] and padded with 0."""
    if image.width > MAX_ASPECT * image.height:
        raise ValueError(f"the line is more than {MAX_ASPECT} times as wide as it is high; cut it into pieces")
    width = max(round(image.width * height / image.height), 1)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)
    planes = pixels[:, :, ::-1].transpose(2, 0, 1) / 127.5 - 1
    return np.pad(planes, ((0, 0), (0, 0), (0, max(least_width - width, 0))))[None]


def decode(probabilities: np.ndarray, classes: list[str]) -> str:
    """Greedy CTC decoding: the likeliest class of each step, with repeats merged and blanks dropped."""
    if probabilities.shape[-1] != len(classes):
        raise ValueError(f"the model has {probabilities.shape[-1]} classes, but its configuration has {len(classes)}")
    return "".join(classes[index] for index, _ in itertools.groupby(probabilities.argmax(-1)))


def recognise(model: Path, configuration: Path, image: Image.Image) -> str:
    classes, height, width = read_configuration(configuration)
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return decode(compiled(as_input(image, height, width))[0][0], classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the .xml file that opforge convert wrote")
    parser.add_argument("configuration", type=Path, help="the model's inference.yml, which lists its characters")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", default="The quick brown fox jumps over 13 lazy dogs", help="a line to render")
    source.add_argument("--image", type=Path, help="a picture of one line of text")
    arguments = parser.parse_args()
    if arguments.model.suffix.lower() != ".xml" or not arguments.model.is_file():
        parser.error(f"{arguments.model} is not an .xml file; make one with: opforge convert MODEL rec.xml")
    try:
        image = render(arguments.text) if arguments.image is None else open_image(arguments.image)
        print(recognise(arguments.model, arguments.configuration, image))
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
