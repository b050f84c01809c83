"""What flags and env files may change, and what they may not."""

import io
import re
from pathlib import Path

import pytest
from dotenv import dotenv_values
from hypothesis import given, settings
from hypothesis import strategies as st

from skyiac.spec.flatten import masked_value
from skyiac.spec.loading.load import load, load_command
from skyiac.spec.loading.overrides import Overrides
from skyiac.spec.project import find_project

SECRET = "hunter2-hunter2"


def loaded_with(machine, text, env_file=None, secret_file=None, **overrides):
    machine.write("t.yaml", text)
    for key, content in (("env_file", env_file), ("secret_file", secret_file)):
        if content is not None:
            overrides[key] = Path(key)
            overrides[key].write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(Path("t.yaml"), find_project(), Overrides(**overrides))


def errors_of(loaded):
    return list(dict.fromkeys(map(str, loaded.findings.errors)))


def secrets_of(task):
    return {name: value.get_secret_value() for name, value in task.spec.secrets.items()}


@pytest.mark.parametrize(
    ("matrix", "flags", "expected"),
    [
        ("LR: [0.1, 0.3]", {"envs": {"LR": "9"}}, "--env: would override LR"),
        ("LR: [0.1, 0.3]", {"envs": {"LR": "0.1"}}, "--env: would override LR"),
        ("LR: [0.1, 0.3]", {"secrets": {"LR": "9"}}, "--secret: would override LR"),
        ("LR: [0.1, 0.3]", {"env_file": "A=1\nLR=9"}, "env_file:2: would override LR"),
        ("LR: [0.1, 0.3]", {"secret_file": "LR=9"}, "secret_file:1: would override LR"),
        ("num_nodes: [1, 2]", {"num_nodes": 3}, "--num-nodes: would override num_nodes"),
        ("resources.cpus: [1, 2]", {"resources": {"cpus": "4"}}, "--cpus: would override cpus"),
        ("resources.cpus: [1, 2]", {"resources": {"cpus": "none"}}, "the command line: would override cpus"),
        ("resources.gpus: [L4, T4]", {"resources": {"accelerators": "A100"}}, "--gpus: would override accelerators"),
        ("resources.use_spot: [true, false]", {"resources": {"use_spot": False}}, "--use-spot: would override"),
        ("resources.region: [a, b]", {"resources": {"infra": "aws"}}, "the command line: would override region"),
        ("resources.autostop: [5, 9]", {"resources": {"autostop": {"idle_minutes": 1}}}, "--autostop: would override"),
    ],
)
def test_nothing_overrides_a_value_of_a_matrix(machine, matrix, flags, expected):
    [error] = errors_of(loaded_with(machine, f"tasks: {{t: {{run: a, matrix: {{{matrix}}}}}}}", **flags))
    assert error.startswith(expected) and "the matrix of t" in error


def test_flags_still_reach_what_a_matrix_does_not_vary(machine):
    stack = "tasks: {t: {run: a, envs: {LR: 1}, matrix: {LR: [0.1, 0.3], resources.cpus: [2]}}}"
    loaded = loaded_with(machine, stack, env_file="SEED=7", resources={"infra": "local", "cpus": "2"}, num_nodes=2)
    assert errors_of(loaded) == []
    assert [(task.spec.envs, task.spec.num_nodes) for task in loaded.tasks] == [
        ({"LR": "0.1", "SEED": "7"}, 2),
        ({"LR": "0.3", "SEED": "7"}, 2),
    ]


_NAMES = st.sampled_from(["A", "B", "FROM_SHELL"])
_VALUES = st.lists(
    st.sampled_from(["x", "é", " ", " #", "\\n", "$A", "${A}", "${B:-d}", "${FROM_SHELL}", "${UNSET}", "${", "}", "="]),
    max_size=4,
).map("".join)
_LINES = _NAMES | st.builds(
    "{0}{1}={2}{3}{2}".format, st.sampled_from(["", "export "]), _NAMES, st.sampled_from(["", "'", '"']), _VALUES
)


@settings(max_examples=150)
@given(st.lists(_LINES, max_size=5).map("\n".join))
def test_env_files_and_secret_files_read_as_python_dotenv_reads_them(machine, monkeypatch, text):
    monkeypatch.setenv("FROM_SHELL", "shell")
    expected = {name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value is not None}
    assert loaded_with(machine, "run: a", env_file=text).tasks[0].spec.envs == expected
    assert secrets_of(loaded_with(machine, "run: a", secret_file=text).tasks[0]) == expected


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("secrets: {PIN: }", {"env_file": f"PIN={SECRET}\nURL=https://${{PIN}}@host"}),
        ("secrets: {IN_SHELL: }", {"env_file": "\nURL=${IN_SHELL}"}),
        ("run: a", {"env_file": "\nURL=${IN_SHELL}", "secrets": {"IN_SHELL": None}}),
        ("run: a", {"env_file": "\nURL=${IN_SHELL}", "secret_file": "PIN=${IN_SHELL}"}),
        ("run: a", {"env_file": "\nURL=${IN_SHELL}\nCOPY=${URL}\nURL=x", "reviewed_secrets": ["IN_SHELL"]}),
        ("run: a", {"env_file": "\nURL=${HF_TOKEN:-none}"}),
        ("run: a", {"env_file": "\nURL=${PULUMI_CONFIG_PASSPHRASE}"}),
        ("tasks: {a: {secrets: {PIN: }}, b: {run: b}}", {"env_file": f"PIN={SECRET}\nURL=${{PIN}}"}),
        (
            "tasks: {a: {run: a}}\ncontroller: {resources: {infra: local}, secrets: IN_SHELL}",
            {"env_file": "\nURL=${IN_SHELL}"},
        ),
    ],
)
def test_a_reference_never_makes_a_plain_env_of_a_secret(machine, monkeypatch, text, flags):
    for name in ("IN_SHELL", "HF_TOKEN", "PULUMI_CONFIG_PASSPHRASE"):
        monkeypatch.setenv(name, SECRET)
    [error] = errors_of(loaded_with(machine, text, **flags))
    assert error.startswith("env_file:2: URL: refers to") and SECRET not in error


def test_a_declared_secret_may_refer_to_another(machine):
    loaded = loaded_with(machine, "secrets: {PIN: , URL: }", env_file="HOST=db\nPIN=12\nURL=${PIN}@${HOST}")
    assert errors_of(loaded) == [] and loaded.tasks[0].spec.envs == {"HOST": "db"}
    assert secrets_of(loaded.tasks[0]) == {"PIN": "12", "URL": "12@db"}


def test_a_command_takes_a_value_for_one_of_the_stacks_secrets_as_a_secret(machine):
    overrides = Overrides(env_file=machine.write("job.env", f"PIN={SECRET}\nA=1"))
    [task] = load_command("a", "command", find_project(), overrides, known_secrets=["PIN", "OTHER"]).tasks
    assert (task.spec.envs, secrets_of(task)) == ({"A": "1"}, {"PIN": SECRET})


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"A=1\nB='{SECRET}", "secret_file:2: is not NAME=VALUE"),
        (f"KEY=first-line\n{SECRET}==", "secret_file:2: does not start with a name"),
        (f"A={SECRET}é".encode("cp1252"), "secret_file:1: is not valid UTF-8"),
        ("A=ab\n" + "A=${A}${A}\n" * 60, "secret_file:17: passes the limit of 120,000 bytes"),
        (
            f"A={'a' * 100_000}\n" + "B=${A}\n" * 9000,
            "secret_file:168: with its references filled in, passes the limit",
        ),
    ],
    ids=["quote", "name", "encoding", "one value", "all values"],
)
def test_a_faulty_file_is_refused_and_not_repeated(machine, content, expected):
    [error] = errors_of(loaded_with(machine, "run: a", secret_file=content))
    assert error.startswith(expected) and SECRET not in error


def test_a_reference_to_nothing_draws_a_warning(machine):
    loaded = loaded_with(machine, "run: a", env_file="OUT=${TYPO}/ckpt\nB=${TYPO:-b}")
    [warning] = map(str, loaded.findings.warnings)
    assert warning.startswith("env_file:1: has a ${...} that neither") and loaded.tasks[0].spec.envs["OUT"] == "/ckpt"


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("envs.PGPASSWORD", SECRET, r"\(hidden, \w{4}\)"),
        ("envs.OPENAI_KEY", SECRET, r"\(hidden, \w{4}\)"),
        ("envs.DB", f"postgres://me:{SECRET}@db:5432/a", r"postgres://me:\(hidden, \w{4}\)@db:5432/a"),
        ("envs.MODEL", "hf://team/model@main", "hf://team/model@main"),
        ("envs.HOST", "http://db:80/a@b", "http://db:80/a@b"),
    ],
)
def test_a_plan_shows_no_password_of_a_plain_env(path, value, expected):
    assert re.fullmatch(expected, masked_value(path, value))
