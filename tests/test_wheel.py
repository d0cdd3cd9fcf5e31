"""The built wheel, in an environment of its own, outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def call(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_wheel_trains_and_compares_beside_a_users_own_files(tmp_path, monkeypatch):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("mempi-*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert tops == {"mempi", "mempi_configs", "mempi_envs", "mempi_eval", "mempi_train"}

    venv.create("env", symlinks=True)
    programs = tmp_path / "env" / "bin"
    call(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-deps", wheel)
    # The dependencies are lent, as installing them again takes minutes. The checkout's own path file is not read.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "lent.pth").write_text(sysconfig.get_path("purelib"))
    assert str(ROOT / "envs") not in call(programs / "python", "-c", "import sys; print(sys.path)")

    own = ["train.py", "eval.py", "envs/__init__.py", "configs/__init__.py", "configs/train.yaml"]
    for path in (Path("project", name) for name in own):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("raise SystemExit('the user has files of these names too')")
    monkeypatch.chdir("project")
    smoke = ["experiment=smoke", "output_dir=run", "memories=[mempi_forced]", "env.workers=1"]
    assert "mempi_forced" in call(programs / "mempi-train", *smoke)
    again = ["agent=tiny", "run=run", "tokenizer=tiny", "memories=[retrieval,mempi]", "max_tasks.test=3"]
    assert "retrieval (k=" in call(programs / "mempi-eval", *again)
    assert {path.name for path in Path().iterdir()} == {"train.py", "eval.py", "envs", "configs", "outputs", "run"}
