"""lm-tokenize encode and decode."""

import json
import os
import pty
import subprocess

import pytest
from support.programs import ENVIRONMENT, FULL, SHARED, command, refused, run
from tokenizers import Tokenizer

END = "<|endoftext|>"


def look(verb, *arguments, tokenizer="bytes", given=b"", stdout=subprocess.PIPE):
    """In bytes, so that no line ending is translated."""
    words = command("lm-tokenize", verb, "--tokenizer", tokenizer, *arguments)
    return subprocess.run(words, input=given, stdout=stdout, env=ENVIRONMENT, timeout=300, check=True).stdout


@pytest.mark.parametrize("name", sorted(path.name for path in SHARED.glob("tokenizers/*")) if FULL else ["t5"])
def test_both_agree_with_the_library(shared, name):
    folder = shared / "tokenizers" / name
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = f'Grüße,  "世界" 🙂</s> 1234{END}\n'
    ids = library.encode(text).ids
    encoded = look("encode", "--json", text, tokenizer=folder)
    assert json.loads(encoded) == {"ids": ids, "tokens": list(map(library.id_to_token, ids)), "text": text}
    assert look("decode", tokenizer=folder, given=encoded).decode() == library.decode(ids, skip_special_tokens=False)
    assert look("decode", "--skip_special_tokens", *ids, tokenizer=folder).decode() == library.decode(ids)


def test_arguments_are_joined_and_standard_input_is_taken_whole():
    assert look("encode", "a", "--", "-b") == b"97 32 45 98\n"
    assert look("encode", given=b"\xef\xbb\xbfa\0\r\n") == look("encode", "-", given=b"a\0\r\n") == b"97 0 13 10\n"
    assert look("encode", given=b"\xff") == b"239 191 189\n"
    assert look("encode", "", given=b"unread") == b"\n"


def test_special_tokens():
    assert look("encode", "a" + END) == b"97 256\n"
    assert list(map(int, look("encode", "--specials_as_text", END).split())) == list(END.encode())
    assert look("decode", "97,256") == f"a{END}".encode()


@pytest.mark.parametrize("form", [[], ["--json"], ["--tokens"]])
def test_each_output_of_encode_decodes_to_the_same_bytes(form):
    text = f'12 "é"\t[3],\0\x1b\r\n{END}'.encode()
    assert look("decode", given=look("encode", *form, given=text)) == text


def test_spellings():
    assert look("encode", "--tokens", ' "') == look("decode", "--tokens", 32, 34) == '32\t"Ġ"\n34\t"\\""\n'.encode()


def test_a_number_after_a_switch_is_an_id():
    assert json.loads(look("decode", "--json", 1, 0))["ids"] == [1, 0]
    assert look("decode", "--json", "false", 97) == look("decode", "--json=0", 97) == b"a"


@pytest.mark.parametrize(
    "ids",
    [
        "104 105",
        "104,105,",
        "104\r\n105\r\n",
        "\ufeff104;\t105",
        "[104, 105]",
        "[[104], [105]]",
        "(104, 105)",
        "[104 105]",
        '"104"\t"105"',
        "['104', '105']",
        "array([104, 105], dtype=uint16)",
        "{'input_ids': [104, 105], 'attention_mask': [1, 1]}",
        "{'input_ids': tensor([[104, 105]], device='cuda:0'), 'attention_mask': tensor([[1, 1]])}",
        "tensor([[104,\n  105]], device='cuda:0')",
        ' {"input_ids": [[104, 105]], "attention_mask": [[1, 1]]}',
    ],
)
def test_ids_as_people_paste_them(ids):
    assert look("decode", given=ids.encode()) == b"hi"


@pytest.mark.parametrize(
    ("ids", "saying"),
    [
        ("1 two", "item 2, 'two'"),
        ("[-100]", "'-100'"),
        ("1.5", "'1.5'"),
        ("1 4294967297", "'4294967297'"),
        ("tensor([1, ..., 2])", "'...'"),
        ("tensor([1, 2", "lacks a bracket"),
        ("{'input_ids': ] [1", "lacks a bracket"),
        ("1 257", "no token 257 (item 2)"),
        ('{"ids": [1, -1]}', "item 2"),
        ('{"text": "a"}', '"input_ids"'),
        ('{"ids": [1', "not valid JSON"),
    ],
)
def test_what_is_no_id_is_named(ids, saying):
    refused("lm-tokenize", "decode", "--tokenizer=bytes", input=ids, saying=[saying])


def test_a_terminal_gets_no_control_character():
    screen, terminal = pty.openpty()
    look("decode", *"a\x1b[2J\x9b\t£".encode(), stdout=terminal)
    os.close(terminal)
    with open(screen, "rb") as shown:
        assert shown.readline().decode() == "a?[2J?\t£\r\n"


@pytest.mark.parametrize("verb", ["train", "encode", "decode"])
def test_help(verb):
    assert run("lm-tokenize", verb, "--help").stdout.startswith(f"Usage: lm-tokenize {verb} ")
