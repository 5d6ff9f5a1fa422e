"""The directory layouts of OTB, VOT, GOT-10k and LaSOT."""

import numpy as np
import pytest

from deeptrackjax import InputError
from deeptrackjax.io import datasets

ROW = "1,2,3,4\n"


@pytest.fixture
def write_sequence(tmp_path):
    def write_files(name, subdirectory, numbers, texts):
        """Writes a one-pixel frame for each of `numbers`, with that value modulo 256, and `texts` by name."""
        (directory := tmp_path / name / subdirectory).mkdir(parents=True)
        for number in numbers:
            (directory / f"{number:04}.pgm").write_bytes(b"P5 1 1 255 " + bytes([number % 256]))
        for file_name, text in texts.items():
            (tmp_path / name / file_name).write_text(text)

    return write_files


def read_pixel_values(sequence):
    return [frame.item() for frame in sequence.read_frames()]


@pytest.mark.parametrize(
    ("name", "frame_count", "expected_numbers"),
    [
        ("David", 770, range(300, 771)),
        ("Football1", 81, range(1, 75)),
        ("Tiger1", 354, range(6, 355)),
        ("Tiger1", 354, range(1, 355)),
    ],
)
def test_otb_sequence_has_only_its_annotated_frames(
    tmp_path, write_sequence, name, frame_count, expected_numbers
):
    write_sequence(
        name, "img", range(1, frame_count + 1), {"groundtruth_rect.txt": ROW * len(expected_numbers)}
    )
    (sequence,) = datasets.find_sequences(tmp_path)
    expected = [number % 256 for number in expected_numbers]
    assert read_pixel_values(sequence) == expected
    assert [frame.item() for frame in sequence.read_selected_frames([0, 70])] == [expected[0], expected[70]]


def test_otb_sequence_with_late_first_number_and_empty_box(tmp_path, write_sequence):
    write_sequence("BlurCar1", "img", [247, 248], {"groundtruth_rect.txt": "1\t2\t3\t4\r\n0 0 0 0\r\n"})
    (sequence,) = datasets.find_sequences(tmp_path)
    assert read_pixel_values(sequence) == [247, 248]
    assert sequence.is_visible.tolist() == [True, False]
    assert sequence.origin.tolist() == [1, 1, 0, 0]


def test_otb_has_one_sequence_per_nonempty_ground_truth_file(tmp_path, write_sequence):
    write_sequence("Jogging", "img", [1], {"groundtruth_rect.1.txt": ROW, "groundtruth_rect.2.txt": ROW})
    write_sequence("Human4", "img", [1], {"groundtruth_rect.1.txt": "", "groundtruth_rect.2.txt": ROW})
    names = [sequence.name for sequence in datasets.find_sequences(tmp_path)]
    assert names == ["Human4", "Jogging.1", "Jogging.2"]
    assert [len(datasets.find_sequences(tmp_path, [name])) for name in ("jogging", "Jogging-2")] == [2, 1]


def test_vot_got10k_and_lasot_layouts_are_detected(tmp_path, write_sequence):
    got10k_labels = {"absence.label": "0\n1\n0", "cover.label": "8\n8\n0"}
    lasot_labels = {"full_occlusion.txt": "0,0,1", "out_of_view.txt": "0,0,0"}
    write_sequence("vot/ball", "color", [1, 2], {"groundtruth.txt": "1,2,4,2,4,6,1,6\n" * 2})
    write_sequence("got/val/GOT-10k_Val_1", "", [1, 2, 3], {"groundtruth.txt": ROW * 3, **got10k_labels})
    write_sequence("got/test/GOT-10k_Test_1", "", [1, 2], {"groundtruth.txt": ROW})
    write_sequence("lasot/cat/cat-1", "img", [1, 2, 3], {"groundtruth.txt": ROW * 3, **lasot_labels})
    got10k_test, got10k_validation, lasot, vot = sequences = datasets.find_sequences(tmp_path)
    assert [sequence.layout for sequence in sequences] == ["got10k", "got10k", "lasot", "vot"]
    np.testing.assert_array_equal(vot.ground_truth, [[1, 2, 3, 4]] * 2)
    assert read_pixel_values(got10k_test) == [1, 2]
    assert got10k_validation.is_visible.tolist() == [True, False, False]
    assert lasot.is_visible.tolist() == [True, True, False]


def test_incomplete_dataset_error_names_what_is_missing(tmp_path, write_sequence):
    write_sequence("short", "img", [1], {"groundtruth_rect.txt": ROW * 2})
    with pytest.raises(InputError, match="1 frames for 2 rows"):
        datasets.find_sequences(tmp_path)[0].read_frames()
    (tmp_path / "list.txt").write_text("short\ndeleted\n")
    with pytest.raises(InputError, match="deleted is incomplete: it is missing"):
        datasets.find_sequences(tmp_path)
    assert len(datasets.find_sequences(tmp_path, ["short"])) == 1


@pytest.mark.parametrize("subdirectory", ["color", ""])
def test_vot_ignores_an_extra_frame_0(tmp_path, write_sequence, subdirectory):
    write_sequence("extra_frame", subdirectory, [0, 1, 2, 3], {"groundtruth.txt": ROW * 3})
    write_sequence("zero_based", subdirectory, [0, 1, 2], {"groundtruth.txt": ROW * 3})
    assert list(map(read_pixel_values, datasets.find_sequences(tmp_path))) == [[1, 2, 3], [0, 1, 2]]


def test_vot_mask_is_read_as_its_bounding_box(tmp_path, write_sequence):
    lines = ["m10,20,4,3,5,2,2,1,2", "m10,20,4,3,3,2,7", "m0,0,0,0,0", "0", "1,2,3,4", "1,2,4,2,4,6"]
    write_sequence("ants", "color", range(1, 7), {"groundtruth.txt": "\n".join(lines)})
    no_box = [np.nan] * 4
    np.testing.assert_array_equal(
        datasets.find_sequences(tmp_path)[0].ground_truth,
        [[11, 21, 2, 2], [10, 20, 4, 2], no_box, no_box, [1, 2, 3, 4], [1, 2, 3, 4]],
    )
    (tmp_path / "ants/groundtruth.txt").write_text("m1,2,3,4,0,12\nm1,2,3,4,0,13\n")
    with pytest.raises(InputError, match="line 2 is not a VOT mask"):
        datasets.find_sequences(tmp_path)[0].read_frames()


@pytest.mark.parametrize(
    "x264_params", ["keyint=16", "keyint=16:open-gop=1:b-adapt=0:scenecut=0", "bframes=0"]
)
def test_selected_video_frames_equal_sequential_decoding(tmp_path, write_sequence, write_video, x264_params):
    write_sequence("Football1", "", [], {"groundtruth_rect.txt": ROW * 74})
    texture = np.random.default_rng(0).integers(256, size=(32, 130, 3), dtype=np.uint8)
    frames = [texture[:, number : number + 48] for number in range(81)]
    path = write_video(tmp_path / "Football1/video.mp4", frames, rotation=90, **{"x264-params": x264_params})
    (sequence,) = datasets.find_sequences(tmp_path)
    expected = np.array(list(sequence.read_frames()))
    for rows in [0, 0, 73], [15, 16, 47], list(range(1, 74, 5)):
        np.testing.assert_array_equal(sequence.read_selected_frames(rows), expected[rows])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="Football1"):
        sequence.read_selected_frames([73])
