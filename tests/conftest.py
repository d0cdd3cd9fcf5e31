import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared" / "data"


def need(present, what):
    """Skips on a machine that lacks something, but never in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def alfworld_data():
    need(find_spec("alfworld"), "the alfworld extra")
    need((SHARED / "alfworld").is_dir(), "ALFWorld games in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def textworld_extra():
    need(find_spec("textworld"), "the textworld extra")


@pytest.fixture(scope="session")
def embedding_extra():
    need(find_spec("sentence_transformers"), "the embedding extra")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
