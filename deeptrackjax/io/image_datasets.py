"""Readers of the datasets for pretraining: unlabeled images, and images with labeled boxes."""

import collections
import math
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.annotations import box_files, delimited
from deeptrackjax.io.video import images

IMAGE_SIZE = 32  # Of the encoder's input, and of CIFAR's images.
FDDB_BOX_SCALE = 0.9  # FDDB's ellipses enclose the whole head, and tracking boxes are tighter.


def open_images(path: Path, colour: bool) -> np.ndarray:
    """Returns uint8 `[N, 32, 32, channels]` images, memory-mapped from a temporary file.

    Args:
        path: An image directory, a .npy or .npz file, or a CIFAR binary archive.
        colour: Whether to convert the images to RGB instead of grayscale.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    with tempfile.TemporaryFile() as file:
        try:
            for pixels in _iterate_images(path):
                image = Image.fromarray(pixels).convert("RGB" if colour else "L")
                file.write(image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR).tobytes())
        except InputError:
            raise
        except (ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"cannot read {path} as .npy, .npz or a CIFAR binary archive: {reason}"
            ) from error
        if not file.tell():
            raise InputError(f"{path} contains no images")
        file.flush()
        return np.memmap(file, np.uint8, "r").reshape(-1, IMAGE_SIZE, IMAGE_SIZE, 3 if colour else 1)


def read_labels(path: Path) -> dict[Path, np.ndarray]:
    """Returns the `[n, 4]` boxes of each image file, from the FDDB directory or from `image,x,y,w,h` rows."""
    labels = _read_fddb_labels(path) if path.is_dir() else _read_label_rows(path)
    if not labels:
        raise InputError(
            f"{path} has no labeled images: give the FDDB directory, or a file of image,x,y,w,h rows"
        )
    for image_path, boxes in labels.items():
        if not image_path.is_file():
            raise InputError(f"{path} lists {image_path}, which does not exist")
        if not (np.isfinite(boxes).all() and (np.array(boxes)[:, 2:] > 0).all()):
            raise InputError(f"{path} has an empty or non-finite box for {image_path}")
    return {image_path: np.array(boxes, np.float32) for image_path, boxes in labels.items()}


def _iterate_images(path: Path) -> Iterator[np.ndarray]:
    if path.is_dir():
        yield from map(images.read_image, images.list_images(path, recursive=True))
    elif path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            yield from _iterate_npy_images(file, path)
    elif path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            names = ["images.npy"] if "images.npy" in archive.namelist() else archive.namelist()
            if len(names) != 1:
                raise InputError(f"{path} contains {', '.join(names)}: name the array of images 'images'")
            yield from _iterate_npy_images(archive.open(names[0]), path)
    else:
        yield from _iterate_cifar_images(path)


def _iterate_npy_images(file: IO[bytes], path: Path) -> Iterator[np.ndarray]:
    """Yields the images of the .npy stream `file` without loading all of them. Errors name `path`."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(file)
    has_image_shape = len(shape) == 3 or (len(shape) == 4 and shape[3] in (1, 3, 4))
    if dtype != np.uint8 or is_fortran_order or not has_image_shape:
        raise InputError(
            f"{path} must contain uint8 [N, H, W] or [N, H, W, 3] in C order, not {dtype} {list(shape)}"
        )
    byte_count = math.prod(shape[1:])
    for _ in range(shape[0]):
        if len(data := file.read(byte_count)) < byte_count:
            raise InputError(f"{path} is truncated")
        image = np.frombuffer(data, np.uint8).reshape(shape[1:])
        yield image[..., 0] if shape[3:] == (1,) else image


def _iterate_cifar_images(path: Path) -> Iterator[np.ndarray]:
    with tarfile.open(path, "r|*") as archive:
        for member in archive:
            name = Path(member.name).name
            if name.endswith(".bin") and not name.startswith(".") and (file := archive.extractfile(member)):
                # CIFAR-100 has two label bytes before each image, and CIFAR-10 has one.
                label_size = 2 if name in ("train.bin", "test.bin") else 1
                while record := file.read(label_size + 3 * IMAGE_SIZE**2):
                    channels = np.frombuffer(record[label_size:], np.uint8).reshape(3, IMAGE_SIZE, IMAGE_SIZE)
                    yield channels.transpose(1, 2, 0)


def _read_fddb_labels(root: Path) -> dict[Path, list]:
    """Returns the scaled bounding boxes of the ellipses in the FDDB directory `root`, by image file."""
    labels: dict[Path, list] = collections.defaultdict(list)
    image_directory = root / "originalPics" if (root / "originalPics").is_dir() else root
    for fold_path in sorted(root.glob("FDDB-folds/*-ellipseList.txt")):
        image_path = fold_path
        for number, line in enumerate(delimited.read_lines(fold_path), 1):
            if "/" in line:
                image_path = image_directory / f"{line.strip()}.jpg"
            elif len(line.split()) > 1:
                try:
                    major, minor, angle, x, y = map(float, line.split()[:5])
                except ValueError as error:
                    raise InputError(f"{fold_path}, line {number}: an ellipse needs five numbers") from error
                width = 2 * FDDB_BOX_SCALE * math.hypot(major * math.cos(angle), minor * math.sin(angle))
                height = 2 * FDDB_BOX_SCALE * math.hypot(major * math.sin(angle), minor * math.cos(angle))
                labels[image_path].append((x - width / 2, y - height / 2, width, height))
    return labels


def _read_label_rows(path: Path) -> dict[Path, list]:
    """Returns the boxes in a text file of `image,x,y,w,h` rows, by image file."""
    labels: dict[Path, list] = collections.defaultdict(list)
    for number, line in enumerate(delimited.read_lines(path), 1):
        name, *fields = delimited.split_fields(line, f"{path}, line {number}") or [""]
        is_header = not labels and [field.lower()[:1] for field in fields] == list("xywh")
        if not name or name.startswith("#") or is_header:
            continue
        try:
            labels[path.parent / name].append(box_files.parse_box(" ".join(fields).replace(",", ".")))
        except InputError as error:
            raise InputError(f"{path}, line {number}: expected image,x,y,w,h") from error
    return labels
