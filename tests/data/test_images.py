"""From a row with images to its tokens and its pixels, against the model's own processor."""

import base64
import csv
import io
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from queue import SimpleQueue
from types import SimpleNamespace

import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from transformers import AutoConfig
from transformers.image_utils import load_image

from megatrain import Batch, Image, RowEncoder
from megatrain.config.schema import DataConfig
from megatrain.data import pictures
from megatrain.data.decoding import Load, decoded_ahead, waited_seconds
from megatrain.data.encoding import Encoder
from megatrain.data.image_tokens import Vision
from megatrain.data.locations import HubData
from megatrain.data.parallel_encoding import CHUNK_ROWS, Encoding
from megatrain.data.pictures import Finder, Picture
from megatrain.data.processor import Processor
from megatrain.data.splits import Splits
from megatrain.data.tokenizer import load_tokenizer
from megatrain.errors import InputError, Notice
from tests.command import write_rows
from tests.data.loading import contents
from tests.pictures import (
    FAMILIES,
    IMAGE,
    chat,
    drawn,
    file_bytes,
    plain_inputs,
    plain_processor,
    saved_processor,
    text,
)

ROW = {"messages": chat([IMAGE, text("What?")], "This."), "images": ["a.png"]}
A = file_bytes(drawn(0))
A64 = base64.b64encode(A).decode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_processor(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


@pytest.fixture(scope="module")
def encode(model):
    return RowEncoder(model, 1000)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(A)
    drawn(1, (9, 30)).save(tmp_path / "b.png")
    return tmp_path


@pytest.fixture
def splits(model, folder):
    config, tokenizer = AutoConfig.from_pretrained(model), load_tokenizer(str(model))

    def opened(path, seq_len=1000, lines=None, pairs=False, **data):
        vision = Vision(lambda: config, str(model), str(model))
        encoder = Encoder(DataConfig(path=str(path), **data), lambda: tokenizer, pairs=pairs, vision=vision)
        lines = [] if lines is None else lines
        return Splits(Encoding(encoder, seq_len, 1000), folder / ".cache", lambda **told: lines.extend(told.values()))

    return opened


def described(batch):
    places = [[(image.start, image.stop, image.key) for image in row] for row in batch.images or ()]
    return [row.tolist() for row in batch.input_ids], [row.tolist() for row in batch.labels], places


@pytest.mark.mostly_slow(8)
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_those_of_the_models_processor(family, folder):
    source = saved_processor(folder / "model", family)
    a, b = ({"type": "image", "path": name} for name in ("a.png", "b.png"))
    messages = chat([a, text("One\n"), b, a], "Yes.", [text("And this? "), b], "No.")
    encode, plain = RowEncoder(source, 1000), plain_processor(source)
    batch, expected = encode([{"messages": messages}, {"messages": chat("Hi", "Ho")}]), plain_inputs(plain, messages)

    # A template that rewrites earlier replies makes a row for each.
    whole = len(batch.lengths) - 2
    assert batch.input_ids[whole].tolist() == expected["input_ids"][0].tolist()
    assert batch.input_ids[-1].tolist() == plain_inputs(plain, chat("Hi", "Ho"))["input_ids"][0].tolist()
    assert [len(row) for row in batch.images][whole:] == [4, 0]
    targets = encode.tokenizer.decode([token for row in batch.labels[:-1] for token in row if token >= 0], True)
    assert targets.replace("</think>", "").split() == ["Yes.", "No."] or targets == "Yes.No."
    in_images = np.concatenate([batch.input_ids[whole][image.start : image.stop] for image in batch.images[whole]])
    token = AutoConfig.from_pretrained(source).image_token_id
    assert (in_images == token).sum() == (expected["input_ids"] == token).sum()
    loaded = [image.load() for image in batch.images[whole]]
    assert loaded[0].keys() == {name for name in expected if name.startswith(("pixel", "image"))}
    for name in loaded[0]:
        joined = torch.cat([each[name] for each in loaded], 1 if family in ("idefics3", "smolvlm") else 0)
        assert torch.equal(joined, expected[name])
    assert described(RowEncoder(plain, 1000)([{"messages": messages}]))[0] == described(batch)[0][:-1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "qwen3_vl", "gemma3"])
def test_the_size_alone_gives_an_images_tokens_under_any_limit(family, folder):
    source = saved_processor(folder / "model", family)
    load = partial(Processor.load, str(source), AutoConfig.from_pretrained(source), load_tokenizer(str(source)))
    sizes = [(1, 1), (3, 3), (1, 3), (2, 150), *np.random.default_rng(0).integers(1, 70, size=(40, 2)).tolist()]
    for most in (None, 4, 15) if family != "gemma3" else (None,):
        processor = load(most)
        for size in sizes:
            picture = Finder().find(drawn(0, size), None)
            assert processor.tensors(picture)  # which raises if the tokens differ
        square = processor.written(Finder().find(drawn(0, (64, 64)), None))
        assert not most or 0 < square.count(processor.mark) <= most
    with pytest.warns(Notice, match="does not take effect"):
        assert not load(1000).changes
    if family != "qwen3_vl":
        with pytest.raises(InputError, match="take 4 or more"):
            load(3)


def turns(*contents):
    return [{"from": ("human", "gpt")[turn % 2], "value": content} for turn, content in enumerate(contents)]


def with_part(part):
    return {"messages": chat([part, text("What?")], "This.")}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("What?", "This."), "image": "a.png"},
        {"messages": chat([{**IMAGE, "index": 0, "text": None}, text("What?")], "This."), "images": '["a.png"]'},
        {"conversations": turns("<image>What?", "This."), "images": [{"bytes": A, "path": "gone.png"}]},
        {"instruction": "<image>What?", "input": "", "output": "This.", "images": [{"bytes": None, "path": "a.png"}]},
        {"question": "What?", "answer": "This.", "image": A},
        {"prompt": ROW["messages"][:1], "completion": ROW["messages"][1:], "images": [A64]},
        with_part({"image": "a.png"}),
        with_part({**IMAGE, "url": ".\\a.png"}),
        with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{A64}"}}),
        with_part({**IMAGE, "source": {"type": "base64", "data": A64}}),
        {**with_part({**IMAGE, "path": "a.png"}), "images": []},
    ],
)
def test_every_layout_gives_the_same_row(row, encode):
    assert described(encode([row])) == described(encode([ROW]))


def test_parts_take_the_images_that_they_name_by_number(encode):
    numbered = {"messages": chat([{**IMAGE, "index": 1}, {**IMAGE, "index": 0}], "So."), "images": ["a.png", "b.png"]}
    assert described(encode([numbered])) == described(
        encode([{"prompt": "", "completion": "So.", "images": ["b.png", "a.png"]}])
    )


def test_pairs_in_each_layout_show_both_sides_the_image(model, encode):
    question, replies = ROW["messages"][:1], {"chosen": "This.", "rejected": "That."}
    sides = {side: chat("", reply)[1:] for side, reply in replies.items()}
    rows = [
        {"prompt": question, **sides},
        {"prompt": "What?", **{side: question + reply for side, reply in sides.items()}},
        {"instruction": "<image>What?", **replies},
        {"conversations": turns("<image>What?"), **{side: turns("", reply)[1] for side, reply in replies.items()}},
    ]
    expected = described(encode([ROW, {**ROW, "messages": question + sides["rejected"]}]))
    encode_pairs = RowEncoder(model, 1000, pairs=True)
    for row in rows:
        assert described(encode_pairs([{**row, "images": ["a.png"]}])) == expected
    drawn(5).save("c.png")
    by_image = {
        side: with_part({"image": name})["messages"] for side, name in (("chosen", "a.png"), ("rejected", "c.png"))
    }
    assert len(encode_pairs([by_image]).lengths) == 2  # which is no tie


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({**ROW, "images": ["a.png", "b.png"]}, "lists 2 images, but its turns have a place for 1"),
        ({**ROW, "images": []}, "lists 0 images, but its turns have a place for 1"),
        ({"instruction": "<image><image>", "output": "a", "image": "a.png"}, "lists 1 image, but .* for 2"),
        ({"instruction": "<image>", "output": "a"}, "lists 0 images"),
        ({**ROW, "image": "b.png"}, "images and image differ"),
        ({**ROW, "images": ["gone.png"]}, "gone.png does not exist"),
        ({**ROW, "images": ["."]}, "is not a file"),
        ({**ROW, "images": [None]}, "must be a path"),
        ({**ROW, "images": [A[:300]]}, "is damaged"),
        ({**ROW, "images": [file_bytes(drawn(0, (64, 64)), "JPEG")[:-500]]}, "is damaged"),
        ({**ROW, "images": [b"<html>"]}, "no format"),
        ({**ROW, "images": [drawn(0, (1, 300))]}, "processor refuses .* aspect ratio"),
        ({**ROW, "images": ["s3://bucket/a.png"]}, "neither a file nor"),
        ({"text": "a", "image": "a.png"}, "needs a conversation"),
        ({**ROW, "audio": "a.wav"}, "only text and images"),
        (with_part({"type": "video", "path": "a.mp4"}), "'video', and only text, images"),
        ({"question": "<|image_pad|>", "answer": "a"}, "token for an image"),
        ({"question": "<|image_pad|>", "answer": "a", "image": "a.png"}, "token for an image"),
    ],
)
def test_a_fault_is_reported_with_its_row(row, cause, encode):
    with pytest.raises(InputError, match=f"Row 2: .*{cause}"):
        encode([ROW, row])


@pytest.mark.parametrize("side", [9000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(InputError, match="more than 80,000,000 pixels"):
        Finder().find(f"P5 {side} {side} 255 ".encode(), None)  # no pixel follows


def test_an_image_in_a_reply_is_no_target(encode):
    batch = encode([{"messages": chat("Draw.", [text("So: "), {"image": "a.png"}, text("Done.")])}])
    (image,), labels = batch.images[0], batch.labels[0]
    assert (labels[image.start : image.stop] == -100).all() and (labels[image.stop : -1] >= 0).all()


def test_a_batch_leaves_a_loaders_worker_with_its_images_decoded(encode, folder):
    batch = encode([ROW])
    expected, sent = batch.images[0][0].load(), pickle.dumps(batch)
    (folder / "a.png").unlink()
    assert torch.equal(pickle.loads(sent).images[0][0].load()["pixel_values"], expected["pixel_values"])


def test_a_tokenizer_alone_cannot_read_images(encode):
    with pytest.raises(InputError, match=r"Row 1: .*folder, hub name or processor"):
        RowEncoder(encode.tokenizer, 100)([ROW])


def test_a_cut_takes_an_image_whole(model, encode):
    row = {"messages": chat([IMAGE], "One.", [IMAGE], "Two."), "images": ["a.png", "b.png"]}
    first, second = encode([row]).images[0]
    for seq_len, length, images in ((second.stop - 1, second.start, 1), (second.stop, second.stop, 2)):
        with pytest.warns(UserWarning, match="1 rows were cut"):
            batch = RowEncoder(model, seq_len)([row])
        assert (batch.lengths, len(batch.images[0]), batch.images[0][0].stop) == ([length], images, first.stop)


def test_ordinary_pictures_are_what_transformers_loads(folder):
    image, exif = drawn(0, (40, 24)), PIL.Image.Exif()
    exif[0x0112] = 6
    files = [file_bytes(image, kind, exif=exif) for kind in ("JPEG", "PNG", "TIFF", "WEBP")]
    files += [file_bytes(image.convert(mode), "JPEG") for mode in ("L", "CMYK")]
    files += [file_bytes(image.convert(mode)) for mode in ("1", "LA", "P", "I;16")]
    files += [file_bytes(image.convert("P"), transparency=each) for each in (3, bytes(range(200)))]
    image.putalpha(drawn(1, image.size).convert("L"))
    for content in [*files, file_bytes(image), file_bytes(image, "GIF")]:
        (folder / "file").write_bytes(content)
        picture, expected = Finder().find("file", None), load_image("file")
        assert (picture.width, picture.height) == expected.size
        assert np.array_equal(picture.decoded(), expected)


def test_paths_are_relative_to_their_file_and_the_cache_notices_a_changed_picture(splits, folder, model):
    def read(name):
        rows = splits(folder / name, lines=(lines := [])).training()
        assert not any("Not read" in line for line in lines)
        return rows, "earlier run" in lines[0]

    (folder / "one").mkdir()
    shutil.copy("a.png", "one")
    write_rows(folder / "one/rows.jsonl", [{"question": "Hi", "answer": "Ho"}, ROW])
    shutil.copytree("one", "two")
    (first, was_cached), (moved, _) = read("one"), read("two")
    assert not was_cached and read("one")[1] and first.summary.fingerprint == moved.summary.fingerprint
    assert "<|im_start|>" in load_tokenizer(str(model)).decode(contents(first)[0][0])  # the processor's template
    assert max(file.stat().st_size for file in folder.glob(".cache/*")) < 2500

    drawn(7).save("two/a.png")
    changed, was_cached = read("two")
    assert not was_cached and contents(changed) == contents(first)
    assert changed.summary.fingerprint != first.summary.fingerprint
    assert (changed.digests == first.digests).tolist() == [True, False]
    with pytest.raises(InputError, match="has changed since"):
        moved.take([1]).images[0][0].load()
    (folder / "two/a.png").unlink()
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: the image .*two/a\.png does not exist"):
        read("two")


def test_a_smaller_picture_brings_back_the_row_that_it_had_pushed_out(splits, folder, encode):
    path = write_rows(folder / "rows.jsonl", [ROW, {**ROW, "images": ["c.png"]}])
    drawn(0, (8, 8)).save("a.png")
    drawn(0, (64, 64)).save("c.png")
    seq_len = encode([ROW]).tokens
    assert len(splits(path, seq_len, lines := []).training()) == 1
    assert "Among them are 1 images" in lines[-1]
    drawn(1, (8, 8)).save("c.png")
    assert len(splits(path, seq_len).training()) == 2


def test_a_holdout_tells_rows_apart_by_their_pictures(splits, folder):
    for number in range(4):
        drawn(number).save(f"{number}.png")
    path = write_rows(folder / "rows.jsonl", [{**ROW, "images": [f"{number % 4}.png"]} for number in range(8)])
    opened = splits(path, holdout=0.25)
    held, trained = (
        {row[0].key for row in rows.take(range(len(rows))).images} for rows in (opened.evaluation(), opened.training())
    )
    assert (len(held), len(trained), held & trained) == (1, 3, set())


@pytest.mark.slow
def test_images_inside_tables_give_the_rows_that_files_do(splits, folder):
    rows = [
        {"question": f"{n}?", "answer": "So.", "images": ["a.png", "b.png"][: n % 3]} for n in range(CHUNK_ROWS + 9)
    ]
    expected = splits(write_rows(folder / "rows.jsonl", rows)).training()
    with (folder / "rows.csv").open("w") as file:
        csv.writer(file).writerows([list(rows[0]), *([*row.values()] for row in rows)])
    inside = [{**row, "images": [{"bytes": (folder / name).read_bytes()} for name in row["images"]]} for row in rows]
    features = {"question": datasets.Value("string"), "answer": datasets.Value("string")}
    table = datasets.Dataset.from_list(inside, datasets.Features(**features, images=datasets.List(datasets.Image())))
    table.to_parquet("rows.parquet")
    table.save_to_disk("saved")
    for path in ("rows.csv", "rows.parquet", "saved", next(folder.glob("saved/*.arrow"))):
        read = splits(path).training()
        assert read.summary.fingerprint == expected.summary.fingerprint
        ours, theirs = (each.take([CHUNK_ROWS + 1]).images[0][1].load() for each in (read, expected))
        assert torch.equal(ours["pixel_values"], theirs["pixel_values"])
    for store in folder.glob(".cache/*.images"):
        assert len(list(store.glob("*/*"))) == 2
        shutil.rmtree(store)
    assert splits("rows.parquet").training().take([1]).images[0][0].load()


def test_a_hub_data_sets_own_files_are_read_without_being_asked_for(monkeypatch):
    opened = []
    monkeypatch.setattr("datasets.utils.file_utils.xopen", lambda name, _: opened.append(name) or io.BytesIO(A))
    names = ["pictures/a.png", "zip://a.png::hf://datasets/some/set@main/all.zip"]
    assert all(Finder().find(name, HubData("some/set", None, ["train"])).content == A for name in names)
    assert opened == ["hf://datasets/some/set/pictures/a.png", names[1]]
    with pytest.raises(InputError, match="neither a file"):
        Finder().find("hf://datasets/some/other/a.png", HubData("some/set", None, ["train"]))


def test_an_address_is_fetched_only_when_asked_for_and_only_once(splits, folder, monkeypatch):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        path = write_rows(folder / "rows.jsonl", [{**ROW, "images": [f"{address}/a.png"]} for _ in range(2)])
        with pytest.raises(InputError, match=r"line 1: .* is an address\. Set data\.fetch_images=true") as raised:
            splits(path).training()
        assert not asked and address not in raised.value.shareable
        for _ in range(2):
            assert splits(path, fetch_images=True).training().take([0]).images[0][0].load()
        assert asked == ["/a.png"]
        with pytest.raises(InputError, match="cannot be fetched: HTTP Error 404"):
            Finder(fetches=True).find(f"{address}/gone.png", None)
        monkeypatch.setattr(pictures, "MOST_FILE_BYTES", 100)
        with pytest.raises(InputError, match="is larger than"):
            Finder(fetches=True).find(f"{address}/a.png", None)
        server.shutdown()


def counted_batches(steps):
    """Batches whose pictures are numbers that decode to 100 bytes, and a queue of what was decoded, with its thread."""
    decoded = SimpleQueue()

    def tensors(picture):
        decoded.put((picture.width, threading.current_thread()))
        if picture.width < 0:
            raise InputError("It is gone.")
        return {"pixel_values": torch.full([25], float(picture.width))}

    def image(number):
        return Image(0, 1, b"", Load(Picture(str(number), "", number, 1), SimpleNamespace(tensors=tensors)))

    return [Batch([[1, 2] for _ in step], images=[[image(number)] for number in step]) for step in steps], decoded


def values(batch):
    return [row[0].load()["pixel_values"][0].item() for row in batch.images]


def test_the_next_batch_is_decoded_in_threads_and_a_shared_picture_once():
    batches, decoded = counted_batches([[1, 1, 2], [2, 3], [-1]])
    ahead = decoded_ahead(batches)
    first = next(ahead)
    numbers, threads = zip(*(decoded.get(timeout=600) for _ in range(3)), strict=True)
    assert sorted(numbers) == [1, 2, 3] and threading.current_thread() not in threads
    assert values(first) == values(first) == [1, 1, 2] and decoded.empty()
    assert values(next(ahead)) == [2, 3]
    with pytest.raises(InputError, match="It is gone"):
        values(next(ahead))
    assert decoded.qsize() == 1 and values(first) == [1, 1, 2]


def test_the_threads_give_the_pixels_the_models_type():
    ahead = decoded_ahead(counted_batches([[1]])[0], torch.bfloat16)
    assert next(ahead).images[0][0].load()["pixel_values"].dtype == torch.bfloat16


@pytest.mark.gpu
def test_the_threads_pin_the_pixels_for_a_gpu():
    torch.cuda.init()
    ahead = decoded_ahead(counted_batches([[7]])[0], torch.bfloat16)
    pixels = next(ahead).images[0][0].load()["pixel_values"]
    assert pixels.is_pinned() and pixels.tolist() == [7] * 25


def test_the_next_batch_gets_more_threads_only_once_it_was_late(monkeypatch):
    monkeypatch.setattr("megatrain.data.decoding.usable_cores", lambda: 8)
    steps = [list(range(first, first + 6)) for first in range(0, 30, 6)]
    batches, decode, allowed = counted_batches(steps)[0], Load.decode, [threading.Event() for _ in steps]
    monkeypatch.setattr(Load, "decode", lambda load: allowed[load.picture.width // 6].wait(600) and decode(load))
    running = []
    for number, batch in enumerate(decoded_ahead(batches)):
        window = batch.images[0][0].load.window
        due = window._running
        allowed[number].set()
        assert values(batch) == steps[number]
        running.append((due, window._running))
    assert running == [(4, 1), (4, 2), (4, 4), (4, 4), (4, 0)]


def test_a_step_counts_only_the_time_that_it_waited_for_its_own_images(monkeypatch):
    (first, second), decoded = counted_batches([[1, 2], [3]])
    monkeypatch.setattr("megatrain.data.decoding.time", SimpleNamespace(perf_counter=lambda: 10 * decoded.qsize()))
    assert values(first) == [1, 2]
    assert (waited_seconds(first), waited_seconds(second), waited_seconds(Batch([[1, 2]]))) == (20, 0, 0)


def test_decoding_ahead_stays_within_its_memory(monkeypatch):
    monkeypatch.setattr("megatrain.data.decoding.usable_cores", lambda: 2)
    steps = [list(range(first, first + 10)) for first in (0, 5, 20)]
    batches, _ = counted_batches(steps)
    for step, batch in zip(steps, decoded_ahead(batches, most_bytes=300), strict=True):
        window = batch.images[0][0].load.window
        for row in (*range(10), 9, 0, 4):
            assert batch.images[row][0].load()["pixel_values"][0] == step[row]
            assert sum(bool(entry.future) for entry in list(window._entries.values())) <= 3
    assert not window._entries and not window._held_bytes
