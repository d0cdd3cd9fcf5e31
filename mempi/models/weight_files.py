"""Tells a local model's weights from those that its folder held before, without reading them."""

from pathlib import Path

from mempi.models.tiny import TINY
from mempi.utils.files import json_object

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def weight_files(name: str) -> list[tuple[str, int, int]]:
    """The name, size and modification time of each weight file in a model's folder, and in an adapter's base's.

    A model from the Hub has none.
    """
    if name == TINY or not Path(name).is_dir():
        return []
    paths = [path for folder in _folders(Path(name)) for path in sorted(folder.iterdir())]
    weights = [path for path in paths if path.suffix in WEIGHT_SUFFIXES and path.is_file()]
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weights]


def _folders(folder: Path) -> list[Path]:
    adapter_config = folder / "adapter_config.json"
    adapter = json_object(adapter_config.read_bytes()) if adapter_config.is_file() else None
    base = adapter and adapter.get("base_model_name_or_path")
    return [folder, Path(base)] if base and Path(base).is_dir() else [folder]
