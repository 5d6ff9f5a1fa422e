"""A pretrained model's files, from the Hugging Face Hub or from a local directory or file."""

import hashlib
from pathlib import Path

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.io import tensors

WEIGHTS_FILE_NAME = "model.safetensors"
# The models that the docs name are pinned to these commits, so that an update on the Hub changes no boxes.
REVISIONS = {
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "facebook/sam2.1-hiera-small": "ee5bba1d82bb8749febdf90f45e84b687142ba03",
    "facebook/sam2.1-hiera-base-plus": "b7320756a13354e7530a63935656d35b2f91a290",
    "facebook/sam2.1-hiera-large": "665f8e2ad61cf5f53d65644ff27c8ee525124610",
}
# Checksums of the large files at those commits, since safetensors does not detect corrupt tensor data.
SHA256 = {
    "facebook/sam2.1-hiera-tiny": "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    "facebook/sam2.1-hiera-small": "0a4067b11ce1e23d5229203f11c718a823060d15a4b23fa2372a7d4b77cbbc60",
    "facebook/sam2.1-hiera-base-plus": "2012733a0de5d03efd1bba550a2847c4551be9ef2e0d497c83074df66189f780",
    "facebook/sam2.1-hiera-large": "dc407dce21301fd94abb395c5099b4f2c455fdc8a8f261ac3d0ea6d4cd197230",
}


def read_tensors(source: str) -> dict[str, np.ndarray]:
    """Returns a model's tensors by name. `source` is as for `find_file`."""
    path = find_file(source)
    if source in SHA256 and not Path(source).exists():
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != SHA256[source]:
                raise InputError(f"{path.resolve()} is damaged: delete it, and it will be downloaded again")
    return tensors.read_arrays(path)


def find_file(source: str, file_name: str = WEIGHTS_FILE_NAME) -> Path:
    """Returns the local path of one of a model's files, which is downloaded if necessary.

    Args:
        source: A directory, a weights file, or a Hub repository with an optional `@revision`.
        file_name: The weights file by default, or another file in the same directory.
    """
    path = Path(source)
    if path.is_dir():
        return path / file_name
    if path.exists() or path.is_absolute() or source.startswith(".") or path.suffix == ".safetensors":
        return path if file_name == WEIGHTS_FILE_NAME else path.parent / file_name
    return _download_file(source, file_name)


def _download_file(source: str, file_name: str) -> Path:
    import huggingface_hub

    repository, _, requested_revision = source.partition("@")
    revision = requested_revision or REVISIONS.get(repository)
    try:
        cached_path = huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision)
        if isinstance(cached_path, str):  # No network access is needed.
            return Path(cached_path)
        # The metadata request fails immediately, whereas a failing download would retry and log.
        url = huggingface_hub.hf_hub_url(repository, file_name, revision=revision)
        huggingface_hub.get_hf_file_metadata(url)
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:
        raise InputError(
            f"cannot download {source} from Hugging Face ({type(error).__name__}): "
            "check the network and the name, "
            f"pass a directory that contains its {file_name} as the weights, or use the tracker fast"
        ) from error
