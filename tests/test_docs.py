"""The docs' examples run, their links lead somewhere, and their tables are those of the result files.

A command runs with tiny models in place of real ones. One that needs a service, a benchmark, a browser or a cluster
has its options checked, and the tests of that part run it.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import reference
from conftest import need_module
from helpers import config

from mempi import Guide
from mempi_configs.plugins import bind
from mempi_eval import evaluate
from mempi_train import train
from mempi_train.commands.export import export
from mempi_train.launching import run_training

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OUTSIDE = re.compile(
    r"=(openai|miniwob|webarena|workarena|terminal|harbor|alfworld|slurm)\b|experiment=(?!smoke)|=all\b|^send="
)
FEW = ["memories=[none,mempi_forced]"]
TINY = {
    "train": ["experiment=smoke", "guide.model=tiny", "collect.tries=40", *FEW],
    "eval": ["agent=tiny", "tokenizer=tiny", "max_tasks.test=2", "rollout.max_steps=2", "logger=files", *FEW],
    "export": ["push_to=null", "min_agreement=0"],
}


def blocks(language):
    texts = (page.read_text() for page in PAGES)
    return [code for text in texts for code in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def lines():
    return [shlex.split(line, comments=True) for code in blocks("sh") for line in code.replace("\\\n", "").splitlines()]


@pytest.fixture(autouse=True)
def _a_finished_run():
    for name in ("errands-…", "terminal-…"):
        shutil.copytree(ROOT / "tests/stored/run-2", Path("outputs", name))
    for example in (ROOT / "examples").glob("*.py"):
        shutil.copy(example, ".")


@pytest.mark.parametrize("words", [each for each in lines() if each and each[0].startswith("mempi-")], ids=" ".join)
def test_a_command(words, monkeypatch):
    name, options = words[0].removeprefix("mempi-"), [word.replace("…", "x") for word in words[1:] if word[0] != "-"]
    Path("outputs/errands-…").rename("outputs/errands-x")
    monkeypatch.syspath_prepend(Path.cwd())
    for variable in ("OPENAI_BASE_URL", "MEMPI_AGENT_MODEL", "ALFWORLD_DATA"):
        monkeypatch.setenv(variable, "x")
    if "--multirun" in words:
        need_module("submitit")
    options = [re.sub(r"^([\w.]+=[\d.]+),.*", r"\1", each) for each in options]
    settings = config(*options, name=name)
    if name in ("train", "eval"):
        bind(*(("agent", settings.agent) if settings.agent else ("env", settings.env)))
    if "format=gguf" in options:
        need_module("gguf")
    if name in ("serve", "feedback") or any(map(OUTSIDE.search, options)):
        return
    if "logs=logs.jsonl" in options:
        said = [{"role": "user", "content": "Where is my kettle?"}, {"role": "assistant", "content": "track it"}]
        Path("logs.jsonl").write_text(json.dumps({"messages": said, "reward": 1}))
    given = {each.split("=")[0] for each in options}
    tiny = [each for each in TINY[name] if not ({"agent", "experiment"} & given & {each.split("=")[0]})]
    {"train": run_training, "eval": lambda checked: evaluate(config=checked), "export": export}[name](
        config(*options, *tiny, name=name)
    )
    products = ["**/results.json", "**/pilot.json", "my-guide/README.md"]
    if stop := getattr(settings, "stop_after", None):
        products.append({"bank": "outputs/errands-??*/bank.jsonl", "distill": "outputs/errands-??*/distilled"}[stop])
    assert len([path for pattern in products for path in Path().glob(pattern)]) == 3


@pytest.mark.parametrize("name", ["errands", "miniwob", "transfer"])
def test_the_experiment_behind_a_result_composes(name):
    assert "none" in config(f"experiment={name}", name="eval" if name == "transfer" else "train").memories


def test_each_ablation_changes_something_of_its_own():
    arms = [path.stem for path in (ROOT / "configs/mempi_configs/ablation").glob("*.yaml")]
    assert (
        len({repr(config("experiment=ablations", f"ablation={arm}", "output_dir=x")) for arm in arms}) == len(arms) > 1
    )


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: str(len(code)))
def test_python(code, monkeypatch):
    def tiny_train(*arguments, overrides=(), **options):
        return train(*arguments, overrides=["experiment=smoke", "algo.steps=1", *FEW, *overrides], **options)

    monkeypatch.setattr("mempi_train.train", tiny_train)
    scope = {"my_agent": lambda goal, hint: [{"role": "assistant", "content": "refund"}], "grade": lambda *_: 1.0}
    exec(code, scope)
    assert isinstance(scope["guide"], Guide)


def test_the_other_commands_name_what_exists():
    extras = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    for words in filter(None, lines()):
        if words[0] == "make":
            subprocess.run(["make", "--dry-run", "-C", ROOT, *words[1:]], check=True, capture_output=True)
        elif words[0] == "pip":
            assert set(",".join(re.findall(r"\[(.*?)\]", " ".join(words))).split(",")) <= {*extras, ""}
        elif words[0] == "python":
            assert (ROOT / words[1]).is_file()


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_reference_is_that_of_the_code(page):
    assert page.read_text() == reference.PAGES[page](), "run python tests/reference.py"


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", ["results.md", "baselines.md", "feedback.md"])
def test_the_tables_are_those_of_the_result_files(name):
    program = "import render, sys; sys.stdout.write(render.filled(sys.stdin.read()))"
    page = (ROOT / "docs" / name).read_text()
    emptied = re.sub(r"(<!-- table: \w+ -->\n)(\|.*\n)+", r"\1", page)
    made = subprocess.check_output([sys.executable, "-c", program], input=emptied, text=True, cwd=ROOT / "eval/results")
    assert made == page != emptied
