"""python -m mempi.gpu_check"""

import os
import sys

from mempi.gpu_check.libraries import ESSENTIAL, shortcomings

if __name__ == "__main__":
    if lacking := shortcomings(ESSENTIAL):
        sys.exit(f"{sys.executable}: {'; '.join(lacking)}. Install that, or run: make gpu-check PYTHON=another")
    os.environ["HF_HUB_OFFLINE"] = "1"  # these are read as transformers is imported
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    from mempi.gpu_check.command import main

    sys.exit(main())
