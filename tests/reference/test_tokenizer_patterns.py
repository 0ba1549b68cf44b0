"""Patterns and character properties against those of Hugging Face's library."""

import random

import pytest
from support.programs import FULL, ROOT, full_only, refused
from support.sampling import sample
from support.tokenizer_checks import (
    FRAGMENTS,
    compare_ids,
    ours,
    random_texts,
    save,
    showing_pieces,
    split,
)
from support.unicode_table import CHARACTERS, table

CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
GPT2 = CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
ENDING = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = rf"(?i:{CONTRACTIONS})|" + r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + ENDING
QWEN2 = LLAMA3.replace("{1,3}", "")
UPPER, LOWER, LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
WRITTEN_OUT = {"gpt2": GPT2, "llama3": LLAMA3, "qwen2": QWEN2}
THROUGH_PCRE2 = {
    "llama3 in a group": f"(?:{LLAMA3})",
    "by case": rf"{LEAD}{UPPER}*{LOWER}+(?i:{CONTRACTIONS})?|{LEAD}{UPPER}+{LOWER}*|\p{{N}}{{1,3}}" + ENDING,
    "possessive": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++"
    + r"[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    "nested classes": " ?[^(\\s|[.,!?\u2026\u3002])]+",
    "intersections": r"[\p{Han}]+|[\p{Lo}\p{M}&&[^\p{Han}]]+|\P{^Letter}",
    "thousands": r"\d{1,3}(?=(?:\d{3})*\b)",
    "from the last match on": r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)|\G\p{Nd}{3}",
    "scripts": r"[\p{Hiragana}\p{Katakana}]+|\p{Hangul}+| ?\p{latin}+|\p{Arabic}|\p{Greek}",
    "ranges": "[\u4e00-\u9fa5\u3040-\u309f]+|[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+| ?[\\p{P}\\p{S}]+",
    "atomic": r"(?>(?>.+|\s\u00e9?|\P{Ll}??\p{L})|a{,2})\p{L}?\b",
    "words": r"\w+|[^\w\s]+|\B",
}
PATTERNS = WRITTEN_OUT | THROUGH_PCRE2
ASCII_FRAGMENTS = [fragment for fragment in FRAGMENTS if fragment.isascii()]


@full_only
def test_the_unicode_table_is_what_the_library_knows():
    assert (ROOT / "common" / "text" / "unicode" / "table.c").read_text() == table()


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns_of_real_models(tmp_path, name):
    count = 20_000 if FULL else 1000
    texts = random_texts(1, count) + random_texts(2, count // 10, ASCII_FRAGMENTS * 3 + FRAGMENTS, 300)
    compare_ids(save(tmp_path, showing_pieces(split(PATTERNS[name]))), texts)


@pytest.mark.parametrize(
    "spec",
    [
        *(showing_pieces(split(pattern)) for pattern in (GPT2, LLAMA3, PATTERNS["by case"], PATTERNS["words"])),
        *(
            showing_pieces({"type": kind, "individual_digits": True})
            for kind in ("Digits", "Punctuation", "Whitespace")
        ),
        *(showing_pieces(normalizer={"type": kind}) for kind in ("NFC", "NFKD", "Lowercase", "StripAccents", "Nmt")),
    ],
)
def test_every_code_point(tmp_path, spec):
    known = [c for c in CHARACTERS if ord(c) < 0x20000 or ord(c) % 97 == 0 or 0x2F800 <= ord(c) < 0x2FB00]
    words = [f"a{character}\u0323 1{character}" for character in sample(known, 11)]
    compare_ids(save(tmp_path, spec), ["".join(words[i : i + 32]) for i in range(0, len(words), 32)])


def random_pattern(draw, depth=0):
    """The pattern, and whether it can be empty, in which case it must not be repeated."""

    def term():
        if depth == 0 and draw.random() < 0.15:
            return draw.choice([*"^$", r"\A", r"\z", r"\Z", r"\b", r"\B", r"\G", "(?=a)", r"(?!\s)", r"(?<!\d)"]), True
        sets = [r"\s", r"\S", r"\d", r"\p{L}", r"\P{Ll}", "[a-c]", r"[^ab\n]", "[]a-]", r"[\w&&[^b]]", "(?i:[k-s])"]
        atom, empty = draw.choice([*"ab1 .\xe9", r"\n", r"\x61", r"\u00e9", r"\x{6f22}", r"\.", "a{", *sets]), False
        if depth < 2 and draw.random() < 0.25:
            inner, empty = random_pattern(draw, depth + 1)
            atom = f"{draw.choice(['(', '(?:', '(?>'])}{inner})"
        repeats = [] if empty else ["*", "*?", "{,2}", "+", "+?", "++", "{2}", "{1,2}+"]
        quantifier = draw.choice(["", "", "", "", "?", "??", "?+", *repeats])
        return atom + quantifier, empty or quantifier.startswith(("?", "*", "{,"))

    branches = [[term() for _ in range(draw.randint(1, 3))] for _ in range(draw.randint(1, 3))]
    text = "|".join("".join(text for text, _ in branch) for branch in branches)
    return text, any(all(empty for _, empty in branch) for branch in branches)


@pytest.mark.parametrize("seed", range(1000 if FULL else 60))
def test_random_patterns(tmp_path, seed):
    draw = random.Random(seed)
    behavior = draw.choice(["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"])
    spec = showing_pieces(split(random_pattern(draw)[0], behavior, draw.random() < 0.5))
    compare_ids(save(tmp_path, spec), random_texts(seed, 150, "aabbc1  \n.]{K\xe9\u6f22\u017f\U0001f468", 10))


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (r"\p{Runic}", r"\p{Runic}"),
        (r"(a)\1", r"the escape \1"),
        (r"\X", r"the escape \X"),
        (r"\xe9", r"the escape \x"),
        ("[[:alpha:]]", "POSIX class"),
        ("(?x) a", "the group (?x"),
        ("(?i:\xe9)", "(?i) beyond ASCII"),
        ("(?i)ss", "'ss' under (?i)"),
        ("(?:a|b*){2}", "repeating what can be empty"),
        ("(?<=a+)", "what PCRE2 cannot run"),
        ("(" * 33 + ")" * 33, "nesting deeper than 32"),
        ("[" * 33 + "a" + "]" * 33, "nesting deeper than 32"),
        ("a" * 4097, "a length above 4096 bytes"),
        ("|".join(map(chr, range(0x4E00, 0x4E80))), "more than 128 groups"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_other_syntax_is_refused_by_name(tmp_path, pattern, name):
    refused("run_tokenizer", save(tmp_path, showing_pieces(split(pattern))), "parse", saying=[name, "not supported"])


def test_a_limit_of_the_matcher_is_an_error_and_not_the_end_of_the_text(tmp_path):
    save(tmp_path, showing_pieces(split("(?:a|aa)+(?=b|c)|.")))
    before, failed, after = ours(tmp_path, "parse", ["aab a", "a" * 80, "aab a"])
    assert "beyond the matcher's limits" in failed["error"]
    assert before == after == compare_ids(tmp_path, ["aab a"])[0]


@pytest.mark.parametrize("name", sample(["by case", "llama3 in a group", "possessive"], 3))
def test_runs_of_a_million(tmp_path, name):
    save(tmp_path, showing_pieces(split(PATTERNS[name])))
    for unit in "aA \n0^" if FULL else " ":
        compare_ids(tmp_path, [unit * 1_000_000 + "x"])
