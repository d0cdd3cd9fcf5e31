"""mempi's own dependencies, which the interpreter in `env.python` need not have."""

import sys
from importlib.util import find_spec

from mempi.errors import require


def require_library(package: str, purpose: str) -> None:
    """Names the command that installs `package`, unless it is there. `purpose` is what needs it."""
    require(
        find_spec(package.replace("-", "_")),
        f"{purpose} needs {package}; run: {sys.executable} -m pip install {package}",
    )
