"""The formats of pretraining data."""

import io
import tarfile

import numpy as np
import pytest

from deeptrackjax import InputError
from deeptrackjax.io import image_datasets

IMAGES = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)


def test_every_format_gives_the_same_images(tmp_path, write_frames):
    np.save(tmp_path / "images.npy", IMAGES)
    np.savez_compressed(tmp_path / "images.npz", images=IMAGES, labels=np.arange(3))
    for name, label_bytes in ("data_batch_1.bin", b"\1"), ("train.bin", b"\1\2"):
        data = b"".join(label_bytes + image.transpose(2, 0, 1).tobytes() for image in IMAGES)
        with tarfile.open(tmp_path / f"{name}.tar.gz", "w:gz") as archive:
            member = tarfile.TarInfo(f"cifar/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    write_frames(tmp_path / "directory" / "class", IMAGES)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(image_datasets.open_images(path, colour=True), IMAGES)
        gray = image_datasets.open_images(path, colour=False)[..., 0]
        np.testing.assert_allclose(gray, IMAGES @ [0.299, 0.587, 0.114], atol=0.51)


def test_truncated_array_is_rejected(tmp_path):
    np.save(path := tmp_path / "images.npy", IMAGES)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="is truncated"):
        image_datasets.open_images(path, colour=True)


def test_fddb_ellipses_become_boxes(tmp_path, write_frames):
    write_frames(tmp_path / "originalPics" / "2002", IMAGES[:1], "{}.jpg")
    (tmp_path / "FDDB-folds").mkdir()
    fold_path = tmp_path / "FDDB-folds" / "FDDB-fold-01-ellipseList.txt"
    fold_path.write_text("2002/1\n1\n20 10 1.5707963 50 60  1\n")
    (boxes,) = image_datasets.read_labels(tmp_path).values()
    np.testing.assert_allclose(boxes, [[41, 42, 18, 36]], atol=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "my photos/1.png,1.5,2,30,40",
        "\ufeffimage;x;y;w;h\r\n\r\nmy photos/1.png;1,5;2;30;40\r\n",
        "# labels\nmy photos/1.png\t1,5\t2\t30\t40",
        '"my photos/1.png" 1.5 2 30 40',
    ],
)
def test_label_rows_are_read_with_any_delimiter(tmp_path, write_frames, text):
    image_path = write_frames(tmp_path / "my photos", IMAGES[:1]) / "1.png"
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert image_datasets.read_labels(tmp_path / "labels.csv")[image_path].tolist() == [[1.5, 2, 30, 40]]
