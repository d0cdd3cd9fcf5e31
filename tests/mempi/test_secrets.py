"""What counts as a secret, and that none is left in a config or an error. Every key here is made up."""

import subprocess
import sys

import pytest
import yaml

from mempi.errors import MempiError, describe
from mempi.runtime.process import error_message
from mempi.utils.secret_options import without_secrets
from mempi.utils.secrets import hide_secrets
from mempi_configs.keys import identity

KEY = "q7Zr2LmX9vTb4KpW8sNd"
# Joined here, so that no scanner takes this file for a leak.
GITLAB = "glpat" + "-" + KEY
GOOGLE = "AIza" + "Sy" + KEY + "Hc3Fy6Ju1Ge5A"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ('curl -H "Authorization: Bearer {}" localhost/v1', "sk-live-abc123"),
        ('{{"headers": {{"Authorization": "Basic {}"}}}}', "dXNlcjpwYXNz"),
        ("PGPASSWORD={} psql -h db", "swordfish"),
        ("export DB_PASS='{}'", "two words"),
        ('bash({{"command": "PGPASSWORD=\\"{}\\" psql"}})', "p@ss;w0rd"),
        ('login({{"user": "ann", "password": "{}"}})', "tulip"),
        ("The database password is {}.", "hunter2"),
        ("Your API key: {}", KEY),
        ("x-api-key: {}", KEY),
        ("agent --api-key {} --fast", "abcdef"),
        ("agent --token={}", KEY),
        ("Command '['agent', '--key', '{}']' failed", KEY),
        ("psql postgres://ann:{}@db/shop", "p@ss"),
        ("redis://:{}@db", "tulip"),
        ("git clone https://{}@localhost/shop.git", KEY),
        ("http://localhost/v1?key={}&page=2", KEY),
        ("curl -s -u ann:{} localhost", "tulip"),
        ("mysql -u root -p{} shop", "tulip"),
        ("sshpass -p {} ssh db", "tulip"),
        ("Incorrect API key provided: {}.", f"sk-proj-{KEY}"),
        ("use {} for it", GITLAB),
        ("use {} for it", GOOGLE),
        ("-----BEGIN RSA PRIVATE KEY-----{}-----END RSA PRIVATE KEY-----", f"\n{KEY}\n{KEY}==\n"),
    ],
)
def test_a_secret_is_hidden_and_the_rest_is_kept(template, secret):
    hidden = hide_secrets(template.format(secret))
    assert hidden == template.format("[hidden]") == hide_secrets(hidden)


@pytest.mark.parametrize(
    "text",
    [
        "Take keychain 1 from drawer 2, then unlock the safe with the key.",
        'Enter the username "ann" and the password "x7Qk" into the text fields.',
        "The password is incorrect. Reset the password: click Forgot.",
        "The Secret: Dare to Dream is a 2020 film.",
        'curl -H "Authorization: Bearer $TOKEN" localhost:8000/v1',
        "PGPASSWORD=${DB_PASSWORD} psql, or set OPENAI_API_KEY=…",
        "token = tokens[i1]; api_key=os.environ['KEY']; login(password=self.password)",
        "mkdir -p out && sort --key 2,2n && mysql -P3306 -p shop && redis-cli -p 6379",
        "agent --max-tokens 4096 --key-file ~/.ssh/id_ed25519 --password-stdin",
        "git checkout 3f786850e387550fdab836ed7e6dc881de23001b",
        'book({"payment_id": "credit_card_4421486", "key": "reservation_2024"})',
        "HuggingFaceTB/SmolLM2-135M-Instruct has eos_token='<|im_end|>'; pip install sk-learn-extras-tools",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert hide_secrets(text) == text


def test_a_key_from_the_environment_is_hidden_whatever_its_shape(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "blue-horse-42")
    monkeypatch.setenv("SHOP_PASSWORD", "postgres")
    assert hide_secrets("postgres refused blue-horse-42") == "postgres refused [hidden]"


@pytest.mark.parametrize(
    "options",
    [
        lambda key: {"command": f"python agent.py --api-key {key}"},
        lambda key: {"command": ["python", "agent.py", "--token", key]},
        lambda key: {"command": ["env", f"SHOP_KEY={key}", "agent"]},
        lambda key: {"command": ["mysql", "-u", "ann", f"-p{key}"]},
        lambda key: {"url": f"https://ann:{key}@localhost/v1"},
        lambda key: {"replicas": [{"name": "a", "password": key}]},
        lambda key: {"headers": {"Ocp-Apim-Subscription-Key": key}},
    ],
)
def test_a_config_keeps_no_key_and_a_new_key_is_the_same_run(options):
    config = {"env": options(KEY)}
    stored = yaml.safe_load(yaml.safe_dump(without_secrets(config)))
    assert stored == {"env": options("[hidden]")}
    assert identity(stored) == identity(config) == identity({"env": options(KEY[::-1])})


def test_an_error_shows_no_key():
    text = f"401 for http://localhost/v1?api_key={KEY}"
    hidden = "401 for http://localhost/v1?api_key=[hidden]"
    assert describe(RuntimeError(text)) == f"RuntimeError: {hidden}"
    assert str(MempiError(text)) == error_message(OSError(text)) == hidden


def test_hiding_imports_no_torch():
    program = f"import sys, mempi.utils.secrets as s; print(s.hide_secrets({GITLAB!r}), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[hidden] False\n"


def test_no_file_or_message_of_a_sweep_holds_the_commands_key(tmp_path):
    agent = (
        "import json, sys\nif json.load(sys.stdin)['task']['id'] == 't0': sys.exit('refused ' + sys.argv[2])\nprint(1)"
    )
    (tmp_path / "agent.py").write_text(agent)
    (tmp_path / "tasks.csv").write_text("id,goal,split\n" + "".join(f"t{n},Count to {n}.,test\n" for n in range(6)))
    options = ["env=command", f"env.command={sys.executable} agent.py --api-key bluehorse", "env.tasks=tasks.csv"]
    command = [sys.executable, "-c", "from mempi_eval.cli import main; main()", "-m", "seed=0,1", "memories=[none]"]
    run = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert "refused [hidden]" in run.stderr and "bluehorse" not in run.stdout + run.stderr
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"multirun.yaml", "config.yaml", "report.html"} <= {path.name for path in files}
    assert [path for path in files if b"bluehorse" in path.read_bytes()] == []
