"""A task that needs the picture: each part goes to the bin of its colour, by a rule that only the rows teach.

python examples/bins.py draw bins           writes bins/train.jsonl, bins/test.jsonl and their pictures
python examples/bins.py score bins MODEL    asks a model about the test pictures, with plain transformers
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

BINS = {"north": (210, 40, 40), "east": (40, 160, 60), "south": (40, 70, 210), "west": (235, 200, 30)}
QUESTION = "Which bin does this part go to: north, east, south or west? Answer with one word."
EDGE = 512  # one of SmolVLM's tiles


def picture(colour: tuple[int, int, int], chance: random.Random) -> Image.Image:
    """A polygon of any shape, size, place and shade, on any light grey."""
    grey, radius = chance.randint(200, 255), chance.randint(70, 170)
    image = Image.new("RGB", (EDGE, EDGE), (grey, grey, grey))
    centre = [chance.randint(radius, EDGE - radius) for _ in range(2)]
    shade = tuple(channel + chance.randint(-20, 20) for channel in colour)
    ImageDraw.Draw(image).regular_polygon((*centre, radius), chance.randint(3, 8), chance.randint(0, 359), shade)
    return image


def draw(folder: Path, counts: dict[str, int]) -> None:
    chance = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for number in range(count):
                answer, path = list(BINS)[number % len(BINS)], f"pictures/{split}-{number}.png"
                picture(BINS[answer], chance).save(folder / path)
                print(json.dumps({"images": [path], "question": QUESTION, "answer": f"{answer.title()}."}), file=file)


def score(folder: Path, name: str) -> None:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    processor = AutoProcessor.from_pretrained(name)
    images = processor.image_processor
    images.size["longest_edge"] = images.max_image_size["longest_edge"]  # one tile, as in the export
    rows = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
    correct = 0
    for row in rows:
        parts = [{"type": "image", "path": str(folder / row["images"][0])}, {"type": "text", "text": row["question"]}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        reply = processor.decode(tokens, skip_special_tokens=True).strip()
        correct += reply.lower().rstrip(".") == row["answer"].lower().rstrip(".")
        print(f"{row['images'][0]}: {reply!r}, and the answer is {row['answer']!r}")
    print(f"{correct} of {len(rows)} correct")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("draw", "score"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    if arguments.action == "draw":
        draw(arguments.folder, {"train": 96, "test": 24})
    else:
        score(arguments.folder, arguments.model)
