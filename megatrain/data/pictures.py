"""Finds the file of each image, checks it before training, and decodes it as transformers' loader does."""

import base64
import hashlib
import io
import os
import stat
import urllib.parse
import urllib.request
import warnings
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import PIL.Image
from PIL import ExifTags, ImageOps

from megatrain.data.locations import HubData, Part
from megatrain.errors import InputError, first_line

MOST_PIXELS = 80_000_000  # decoded, such a picture takes 320 MB
MOST_FILE_BYTES = 2**29

_FETCH_SECONDS = 30
_REMEMBERED_FILES = 4096
_BASE64_OPENINGS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")  # of JPEG, PNG, GIF and WebP
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class Picture(NamedTuple):
    """A reference to an image that was found to be sound."""

    digest: str  # of the file's bytes
    name: str  # for the user
    width: int
    height: int
    path: str = ""
    stamp: str = ""  # of the file, when it was read
    content: bytes | PIL.Image.Image | None = None  # in place of a file, where no cache is kept

    @property
    def is_unchanged(self) -> bool:
        with suppress(OSError):
            return _stamp(Path(self.path), self.digest) == self.stamp
        return False

    def decoded(self) -> PIL.Image.Image:
        content = self.content
        if content is None:
            try:
                content = Path(self.path).read_bytes()
            except OSError as error:
                cause = f"Cannot read the image {self.path} any more: {error.strerror}."
                raise InputError(cause).quoting(self.path) from error
            if hashlib.sha256(content).hexdigest() != self.digest:
                raise InputError(f"The image {self.path} has changed since its row was read.").quoting(self.path)
        return _upright_rgb(PIL.Image.open(io.BytesIO(content)) if isinstance(content, bytes) else content)


class Finder:
    """Images that have no local file of their own are copied into `store` as they are, or else stay in memory."""

    def __init__(self, store: Path | None = None, fetches: bool = False) -> None:
        self._store, self._fetches = store, fetches
        self._recent: OrderedDict[str, Picture] = OrderedDict()  # many rows may ask about one image

    def find(self, source: Any, part: Part | None) -> Picture:
        """`part` is the data that names the image. Without it, a path is relative to the working folder."""
        if isinstance(source, dict):  # as `datasets` and OpenAI's clients write it
            given = (source.get(key) for key in ("bytes", "path", "url", "data", "image"))
            return self.find(next(filter(None, given), None), part)
        if isinstance(source, PIL.Image.Image):
            return _in_memory(source)
        if isinstance(source, bytes):
            return self._kept(source, "in the row")
        if not isinstance(source, str | os.PathLike) or not (name := os.fspath(source).strip()):
            raise InputError("an image must be a path, an address, or the bytes of a file.")
        if name.startswith(("data:", *_BASE64_OPENINGS)) and (content := _from_base64(name)):
            return self._kept(content, "in the row")
        if name.startswith("file://"):
            name = urllib.parse.unquote(name.removeprefix("file://"))
        if "://" in name or (isinstance(part, HubData) and not Path(name).is_absolute()):
            return self._remembered(f"{part} {name}") or self._remember(f"{part} {name}", self._remote(name, part))
        folder = Path() if not isinstance(part, Path) else part if part.is_dir() else part.parent
        return self._local(folder.absolute(), name)

    def _local(self, folder: Path, name: str) -> Picture:
        path = folder / os.path.expanduser(name)  # noqa: PTH111 (which leaves an unknown user's name as it is)
        try:
            if "\\" in name and not path.exists():  # as Windows writes it
                path = folder / name.replace("\\", "/")
            if known := self._remembered(str(path)):
                return known
            if not stat.S_ISREG(path.stat().st_mode):
                raise _faulty(str(path), "is not a file")
            stamp = _stamp(path)
            with path.open("rb") as file:
                size = _checked_size(file, str(path))
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except InputError:
            raise
        except FileNotFoundError as error:
            where = "" if Path(name).is_absolute() else ". A path is relative to its data file"
            raise _faulty(str(path), f"does not exist{where}") from error
        except (OSError, ValueError) as error:
            raise _faulty(str(path), f"cannot be read: {getattr(error, 'strerror', None) or error}") from error
        return self._remember(str(path), Picture(digest, name, *size, str(path), stamp))

    def _remote(self, name: str, part: Part | None) -> Picture:
        """A hub data set's own files are a part of the data that the user named."""
        root = f"hf://datasets/{part}"
        is_own = isinstance(part, HubData) and (
            "://" not in name or name.rpartition("::")[2].startswith((f"{root}/", f"{root}@"))
        )
        if not is_own and not name.lower().startswith(("http://", "https://")):
            raise _faulty(name, "is neither a file nor an http or https address")
        if not is_own and not self._fetches:
            raise _faulty(name, "is an address. Set data.fetch_images=true to download such images")
        try:
            if is_own:
                from datasets.utils.file_utils import xopen

                opened = xopen(name if "://" in name else f"{root}/{name}", "rb")
            else:
                quoted = urllib.parse.quote(name, safe="%/:=&?~#+!$,;'@()*[]")
                request = urllib.request.Request(quoted, headers={"User-Agent": "megatrain"})
                opened = urllib.request.urlopen(request, timeout=_FETCH_SECONDS)
            with opened as file:
                content = file.read(MOST_FILE_BYTES + 1)
        except Exception as error:  # of the network, the server or the hub
            raise _faulty(name, f"cannot be fetched: {first_line(error)[:100]}") from error
        if len(content) > MOST_FILE_BYTES:
            raise _faulty(name, f"is larger than {MOST_FILE_BYTES // 2**20} MiB")
        return self._kept(content, name)

    def _kept(self, content: bytes, name: str) -> Picture:
        digest = hashlib.sha256(content).hexdigest()
        picture = Picture(digest, name, *_checked_size(io.BytesIO(content), name))
        if self._store is None:
            return picture._replace(content=content)
        path = self._store / digest[:2] / digest
        picture = picture._replace(path=str(path), stamp=str(len(content)))
        if not picture.is_unchanged:
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(content)
            unfinished.replace(path)
        return picture

    def _remembered(self, key: str) -> Picture | None:
        known = self._recent.get(key)
        return known if known and known.is_unchanged else None

    def _remember(self, key: str, picture: Picture) -> Picture:
        if picture.path:
            self._recent[key] = picture
            if len(self._recent) > _REMEMBERED_FILES:
                self._recent.popitem(last=False)
        return picture


def has_image_ending(path: Path) -> bool:
    return path.suffix.lower() in PIL.Image.registered_extensions()


def _stamp(path: Path, digest: str = "") -> str:
    """A copy in the store is named by its digest, and several processes may write it, so only its size counts."""
    status = path.stat()
    return str(status.st_size) if path.name == digest else f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except ValueError as error:
        raise _faulty("in the row", "is not valid base64") from error


def _in_memory(image: PIL.Image.Image) -> Picture:
    _check_pixels(image, "in the row")
    try:
        image = _upright_rgb(image)
    except Exception as error:  # Pillow reads a file only now
        raise _faulty("in the row", f"is damaged: {first_line(error)[:100]}") from error
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
    return Picture(digest, "in the row", *image.size, content=image)


def _checked_size(file: BinaryIO, name: str) -> tuple[int, int]:
    """The upright width and height. Only decoding shows damage, but a JPEG file needs just an eighth of its size."""
    PIL.Image.init()
    formats = [kind for kind in PIL.Image.ID if kind != "EPS"]  # which Pillow would hand to another program
    try:
        with warnings.catch_warnings(action="ignore"):
            image = PIL.Image.open(file, formats=formats)
            _check_pixels(image, name)
            width, height = image.size
            if image.draft(None, (1, 1)) is None:
                return _upright_rgb(image).size
            _upright_rgb(image)
            return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _TURNED else (width, height)
    except InputError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except PIL.UnidentifiedImageError as error:
        raise _faulty(name, "is damaged, or is in no format that Pillow reads") from error
    except Exception as error:  # each format's decoder fails in its own way
        raise _faulty(name, f"is damaged: {first_line(error)[:100]}") from error


def _check_pixels(image: PIL.Image.Image, name: str) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> InputError:
    return _faulty(name, f"has more than {MOST_PIXELS:,} pixels. Make it smaller")


def _upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """What `transformers.image_utils.load_image` does, without Pillow's warning about a palette's transparency."""
    image = ImageOps.exif_transpose(image)
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")


def _faulty(name: str, fault: str) -> InputError:
    return InputError(f"the image {name[:300]} {fault.rstrip('.')}.").quoting(name[:300])
