import pytest

from deeptrackjax.core import hashing

SOURCE = '"""Module."""\n\n\ndef scale(x):\n    """Doubles x."""\n    return 2 * x  # Comment.\n'


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("Comment", "Another comment", True),
        ("Doubles x", "Returns 2 x", True),
        ('    """Doubles x."""\n', "\n\n", True),
        ("2 * x", "(2*x)", True),
        ("2 * x", "3 * x", False),
        ("2 * x", "2 + x", False),
        ("2 * x", "x * 2", False),
    ],
)
def test_source_hash_depends_only_on_code(old, new, is_equal, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "__file__", str(tmp_path / "core" / "hashing.py"))
    hashes = []
    for text in SOURCE, SOURCE.replace(old, new):
        (tmp_path / "module.py").write_text(text)
        hashes.append(hashing.hash_source.__wrapped__("*.py"))
    assert (hashes[0] == hashes[1]) == is_equal


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        ({"seed": 1}, "seed=0, not 1"),
        ({"settings": {"cues": ("hog",), "rate": 0.2}}, "rate=0.1, not 0.2"),
        ({"settings": {}}, "settings={'cues': ['hog'], 'rate': 0.1}, not {}"),
        ({"loss_sha256": "b"}, "different loss"),
        ({"cues_sha256": "b"}, "different cues"),
    ],
)
def test_find_mismatch_names_first_difference(change, expected):
    saved = {"seed": 0, "settings": {"cues": ["hog"], "rate": 0.1}, "loss_sha256": "a"}
    assert hashing.find_mismatch(saved, saved | change) == expected
