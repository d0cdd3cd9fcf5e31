import subprocess
import sys

TWO_JOBS = """
import gc, sys, weakref
from mempi.runtime.process import importing_libraries

class Model:
    pass

before = gc.get_freeze_count()
with importing_libraries():
    assert not gc.isenabled()
    sys.modules["torch"] = sys
assert gc.isenabled() and gc.get_freeze_count() > before
model = Model()
model.itself, left = model, weakref.ref(model)
with importing_libraries():
    del model
gc.collect()
assert left() is None
"""


def test_the_libraries_are_never_searched_for_garbage_but_an_earlier_jobs_model_is():
    assert subprocess.run([sys.executable, "-c", TWO_JOBS], check=False).returncode == 0
