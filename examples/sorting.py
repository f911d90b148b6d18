"""A task that a tiny model learns from a random start, and that guessing never solves: sort ten letters.

python examples/sorting.py FOLDER    writes FOLDER/train.jsonl and FOLDER/test.jsonl
"""

import argparse
import json
import random
from pathlib import Path

LETTERS = "abcdefghij"
ROWS = {"test": 2000, "train": 32000}


def write(folder: Path) -> None:
    chance = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in ROWS.items():
        questions = ("".join(chance.choices(LETTERS, k=10)) for _ in range(count))
        rows = ({"question": question, "answer": "".join(sorted(question))} for question in questions)
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
