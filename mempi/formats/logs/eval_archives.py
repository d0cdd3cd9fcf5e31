"""Opens Inspect's `.eval` logs, which are zip files with a JSON file for each sample.

Inspect's own reader comes with all of Inspect, and some thirty other packages.
"""

import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from mempi.errors import require
from mempi.formats.logs.log_records import NotALogError
from mempi.formats.tables.tables import MAX_BYTES
from mempi.utils.text import decoded

SUFFIX = ".eval"


def sample_texts(path: Path) -> Iterator[tuple[str, str]]:
    """The name and the JSON of each sample. Of a sample that was run again, the last counts."""
    if sys.version_info >= (3, 14):
        import zipfile

        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError, zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}
            for name, member in members.items():
                if name.startswith("samples/") and name.endswith(".json"):
                    require(member.file_size <= MAX_BYTES, f"{path}, {name} is over {MAX_BYTES // 2**20} MiB")
                    yield name, decoded(archive.read(member), f"{path}, {name}")
    except (EOFError, RuntimeError, ZstdError, zipfile.BadZipFile, zlib.error) as error:
        raise NotALogError(f"{path} cannot be opened as one of Inspect's logs: {error}") from error
