"""Random rows for timing Qwen3-VL: pictures of many sizes with captions, and the same rows with text in their place.

python examples/captions.py FOLDER    writes FOLDER/pictures.jsonl, its JPEG files, and FOLDER/text.jsonl
"""

import argparse
import json
import random
import string
from pathlib import Path

from PIL import Image

ROWS = 160
ROW_TOKENS = 2048  # every row reaches this length. A picture is about half of it
TOKEN_PIXELS = 32  # along each side


def write(folder: Path) -> None:
    chance = random.Random(0)

    def digits(count: int) -> str:
        """Each is one token."""
        return "".join(chance.choices(string.digits, k=count))

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "pictures.jsonl").open("w") as pictures, (folder / "text.jsonl").open("w") as text:
        for number in range(ROWS):
            across, down = chance.randint(24, 40), chance.randint(24, 40)
            blurred = Image.frombytes("RGB", (128, 128), chance.randbytes(3 * 128 * 128))
            blurred.resize((across * TOKEN_PIXELS, down * TOKEN_PIXELS)).save(folder / f"{number}.jpg", quality=90)
            question, answer = digits(16), digits(ROW_TOKENS - across * down)
            print(json.dumps({"image": f"{number}.jpg", "question": question, "answer": answer}), file=pictures)
            in_its_place = digits(across * down + 2)  # a mark stands on either side of a picture
            print(json.dumps({"question": in_its_place + question, "answer": answer}), file=text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
