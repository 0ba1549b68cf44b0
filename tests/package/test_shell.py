"""The installed man pages and completion, in groff, man-db and an interactive bash."""

import os
import re
import shlex

import pytest
from support.help_text import PROGRAMS, every_command, example_lines, help_of, options_of, subcommands_of
from support.installing import call
from support.programs import ROOT

COMMANDS = every_command()
TAB, INSERT_ALL, SHOW = "\t", "\x1b*", "\x14"


def rendered(page):
    """With the lines as wide as an 80-column terminal makes them."""
    result = call("groff", "-k", "-man", "-Tutf8", "-ww", "-rLL=78n", "-P-cbou", page)
    assert result.stderr == ""
    return result.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_a_man_page_has_its_commands_options_notes_and_examples(prefix, command):
    name = command.replace(" ", "-")
    page = prefix / f"share/man/man1/{name}.1"
    text = rendered(page)
    assert set(options_of(command)) <= set(re.findall(r"^ +(--\S+)", text, re.MULTILINE))
    assert {line.strip() for line in example_lines(command)} <= {line.strip() for line in text.splitlines()}
    unwrapped = "".join(text.split())
    assert [
        line for line in help_of(command).splitlines() if line[:4].isspace() and "".join(line.split()) not in unwrapped
    ] == []
    related = re.findall(r"(\S+)\((\d)\)", text.partition("SEE ALSO")[2].rpartition("\nlmsuite ")[0])
    assert {(f"{name}-{word}", "1") for word in subcommands_of(command)} | {("lmsuite", "7")} <= set(related)
    assert all((prefix / f"share/man/man{section}/{other}.{section}").exists() for other, section in related)
    assert re.search(f'"{name} - [a-z].+"', call("lexgrog", page).stdout)  # what apropos shows


def test_man_finds_the_pages_beside_a_folder_on_the_path(prefix):
    path = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "MANPATH": ""}
    assert str(prefix / "share/man") in call("manpath", env=path).stdout.strip().split(":")
    assert set(re.findall(r"(lm-\w+)\(1\)", rendered(prefix / "share/man/man7/lmsuite.7"))) == set(PROGRAMS)


@pytest.fixture(params=["sourced", "loaded on demand"])
def type_in(request, prefix, tmp_path):
    """Types each text at bash's prompt, and gives what then stands on the line."""
    for name in ("my data.h5", "my folder/x", "tokens.bin", "trained/x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    environment = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "HOME": str(tmp_path), "INPUTRC": "/dev/null"}
    environment |= {"HISTFILE": "/dev/null", "TERM": "dumb", "XDG_DATA_DIRS": str(prefix / "share")}
    script = prefix / "share/bash-completion/completions/lm-train"
    if request.param != "sourced":
        script = "/usr/share/bash-completion/bash_completion"
    start = f"source {shlex.quote(str(script))}\n"
    start += """bind -x '"\\C-t": printf "<%s>\\n" "$READLINE_LINE"; READLINE_LINE='\n"""

    def type_in(texts):
        keys = start + "".join(text + SHOW for text in texts)
        bash = call("bash", "--norc", "-i", input=keys, env=environment, cwd=tmp_path, start_new_session=True)
        lines = re.findall(r"^<(.*)>$", bash.stdout, re.MULTILINE)
        return dict(zip(texts, lines, strict=True))

    return type_in


def test_tab_completes(type_in):
    additions = {
        "lm-shard ver": "ify ",
        "lm-shard info --js": "on ",
        "lm-shard info --shard_t": "",  # the program's own option
        "lm-shard info ver": "",
        "lm-shard tok": "ens.bin ",
        "lm-shard --json tok": "ens.bin ",
        "lm-tokenize train --vocab_s": "ize ",
        "lm-train --total_b": "atch_size ",
        "lm-train --device cu": "da ",
        "lm-train --device=cu": "da ",
        "lm-train --device cpu --dtype b": "float16 ",
        "lm-train --batch_size a": "uto ",
        "lm-train --lr tok": "",
        "lm-train --recipe galore_8": "bit_7b ",
        "lm-train --recipe=apollo_mini_6": "0m ",
        "lm-train --model-config llama_9": "m ",
        "lm-train --model_config ./tok": "ens.bin ",
        "lm-train --data_path my\\ d": "ata.h5 ",
        "lm-train --data_path 'my d": "ata.h5' ",
        "lm-train --save_dir my": "\\ folder/",
        "lm-train --save_dir=t": "rained/",
        "lm-convert tr": "ained/",
    }
    expected = {text + TAB: text + addition for text, addition in additions.items()}
    expected["lm-train --total-b" + TAB] = "lm-train --total_batch_size "
    assert type_in(expected) == expected


def test_every_subcommand_option_and_recipe_is_offered(type_in):
    offers = {f"{command} --": options_of(command) for command in COMMANDS}
    offers |= {f"{program} ": subcommands_of(program) for program in PROGRAMS if subcommands_of(program)}
    offers["lm-train --recipe="] = offers["lm-train --recipe "] = [p.stem for p in ROOT.glob("configs/recipes/*.json")]
    lines = type_in([text + INSERT_ALL for text in offers])
    for text, words in offers.items():
        assert sorted(lines[text + INSERT_ALL].removeprefix(text.removesuffix("--")).split()) == sorted(words), text
