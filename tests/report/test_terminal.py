"""The commands as their own processes: imports, colour, pipes and shells."""

import contextlib
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from report.folders import losses, write_run

UNPAUSE = [sys.executable, "-m", "unpause"]
COMMANDS = [["ls"], ["show", "a"], ["diff", "a", "a"]]


@pytest.fixture(autouse=True)
def one_run(look):
    write_run("runs/a", metrics=losses([2, 1]))


def on_terminal(command, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"} | variables
    ours, theirs = pty.openpty()
    output = b""
    with subprocess.Popen([*UNPAUSE, *command], stdout=theirs, env=environment), contextlib.suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 65536):
            output += chunk
    os.close(ours)
    return output.decode()


@pytest.mark.parametrize("command", [*COMMANDS, ["report", "a"], ["completion", "bash"]])
def test_looking_loads_nothing_heavy(command):
    done = subprocess.run([sys.executable, "-X", "importtime", *UNPAUSE[1:], *command], capture_output=True, text=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    heavy = {"torch", "numpy"} if command[0] == "completion" else {"torch", "numpy", "omegaconf", "pydantic"}
    assert done.returncode == 0 and "argparse" in loaded and not loaded & heavy


@pytest.mark.parametrize("command", COMMANDS)
def test_a_terminal_gets_colour_unless_it_declines(command):
    assert "\x1b[34mfinished" in on_terminal(command)
    plain = on_terminal(command, NO_COLOR="1")
    assert "finished" in plain and "\x1b" not in plain


@pytest.mark.parametrize("command", [*COMMANDS, ["ls", "--json"]])
def test_a_closed_pipe_ends_the_command_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*UNPAUSE, *command], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_terminal_without_unicode_gets_the_numbers():
    output = on_terminal(["show", "a"], PYTHONIOENCODING="ascii")
    assert "train/loss" in output and "Checkpoints" in output and "?" not in output


@pytest.fixture
def completion(look, monkeypatch):
    monkeypatch.setattr("unpause.config.sources.recipe_files", lambda: {"geoloc": Path(), "regbench": Path()})
    Path("real.yaml").touch()

    def write(shell):
        if not shutil.which(shell):
            pytest.skip(f"needs {shell}")
        Path("script").write_text(look("completion", shell))

    return write


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("sh", "show"),
        ("show --wa", "--watch"),
        ("show ru", "runs"),
        ("config re", "recipe:geoloc recipe:regbench real.yaml"),
        ("config recipe :", "geoloc regbench"),
        ("config real.yaml recipe : ge", "geoloc"),
    ],
)
def test_bash_completes_commands_options_and_recipes(completion, words, offered):
    completion("bash")
    script = f"""source ./script; COMP_WORDS=(unpause {words}); COMP_CWORD={len(words.split())}
        _shtab_unpause; echo "${{COMPREPLY[*]}}" """
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (offered, "")


@pytest.mark.parametrize(("words", "offered"), [("sh", "show"), ("config recipe:g", "recipe:geoloc")])
def test_fish_completes_commands_and_recipes(completion, words, offered):
    completion("fish")
    script = f"source ./script; complete -C 'unpause {words}'"
    done = subprocess.run(["fish", "--no-config", "-c", script], capture_output=True, text=True)
    assert (done.stdout.split()[0], done.stderr) == (offered, "")


@pytest.mark.parametrize(
    ("words", "offered"), [("sh", "show"), ("config real.yaml recipe:g", "recipe:geoloc"), ("diff x ru", "runs")]
)
def test_zsh_completes_commands_recipes_and_folders(completion, words, offered):
    completion("zsh")
    setup = 'autoload -U compinit; compinit -u -D; eval "$(<script)"; unpause() { print -r -- $@[-1] >typed; exit }'
    # zsh completes only on a terminal, which zpty gives it.
    session = 'zmodload zsh/zpty; zpty z zsh -fi; zpty -w z $1; zpty -r z out "*ready*"; zpty -w z $2; zpty -r z'
    command = ["zsh", "-fc", session, "zsh", f"{setup}; PS1=rea'dy'", f"unpause {words}\t"]
    subprocess.run(command, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"}, timeout=60)
    assert Path("typed").read_text().strip().rstrip("/") == offered
