"""Tells a local model's weights from those that its folder held before, without reading them whole."""

import hashlib
from pathlib import Path

from mempi.models import TINY
from mempi.utils.files import json_object

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
SAMPLES = 256  # blocks, spread evenly over a file
BLOCK_BYTES = 16_384


def weight_files(name: str) -> list[tuple[str, int, str]]:
    """The name, size and sampled hash of each weight file in a model's folder, and in an adapter's base's.

    A model from the Hub has none.
    """
    if name == TINY or not Path(name).is_dir():
        return []
    paths = [path for folder in _folders(Path(name)) for path in sorted(folder.iterdir())]
    weights = [path for path in paths if path.suffix in WEIGHT_SUFFIXES and path.is_file()]
    return [(path.name, path.stat().st_size, _sampled_hash(path)) for path in weights]


def _sampled_hash(path: Path) -> str:
    """Training changes nearly every block. A modification time would also change when the model is only copied."""
    stride = max(path.stat().st_size // SAMPLES, BLOCK_BYTES)
    sampled = hashlib.sha256()
    with path.open("rb") as file:
        for offset in range(0, path.stat().st_size, stride):
            file.seek(offset)
            sampled.update(file.read(BLOCK_BYTES))
    return sampled.hexdigest()[:16]


def _folders(folder: Path) -> list[Path]:
    adapter_config = folder / "adapter_config.json"
    adapter = json_object(adapter_config.read_bytes()) if adapter_config.is_file() else None
    base = adapter and adapter.get("base_model_name_or_path")
    return [folder, Path(base)] if base and Path(base).is_dir() else [folder]
