"""python -m mempi.gpu_check"""

import os
import sys
from importlib.util import find_spec

if __name__ == "__main__":
    if missing := [name for name in ("torch", "transformers", "peft") if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; install them, or run: make gpu-check PYTHON=another")
    os.environ["HF_HUB_OFFLINE"] = "1"  # these are read as transformers is imported
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    from mempi.gpu_check.command import main

    sys.exit(main())
