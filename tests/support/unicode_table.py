"""Prints common/text/unicode/table.c from what Hugging Face's library does with each character.

When the library moves to a new version of Unicode, a test of scripts/test.sh --full fails. Then run this in tests/:

    ../.reference-env/bin/python -m support.unicode_table >../common/text/unicode/table.c
"""

import struct
import sys
import textwrap

from tokenizers import Regex, normalizers, pre_tokenizers

CHARACTERS = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
GROUPS = {"C": "snocf", "L": "ultmo", "M": "nce", "N": "dlo", "P": "cdseifo", "S": "mcko", "Z": "slp"}
CATEGORIES = [group + letter for group, letters in GROUPS.items() for letter in letters]
ALL = "".join(CHARACTERS)
SCRIPTS = """Latin Greek Cyrillic Armenian Hebrew Arabic Devanagari Bengali Gurmukhi Gujarati Oriya Tamil Telugu Kannada
Malayalam Sinhala Thai Lao Tibetan Myanmar Georgian Hangul Ethiopic Khmer Mongolian Hiragana Katakana Bopomofo Han"""
TEMPLATE = """\
/* Made by tests/support/unicode_table.py. The facts are those of the Unicode Character Database. */
#include "common/text/unicode/table.h"

#include <stddef.h>

/* clang-format off */
static const uint32_t PROPERTIES[] = {{
{properties}
}};

static const uint32_t GRAPHEMES[] = {{
{graphemes}
}};

static const uint32_t SCRIPTS[] = {{
{scripts}
}};

const char *const lm_script_names[] = {{
{script_names}
}};

const lm_case_run lm_case_runs[] = {{
{cases}
}};
/* clang-format on */

const lm_run_table lm_property_table = {{PROPERTIES, sizeof PROPERTIES / sizeof *PROPERTIES}};
const lm_run_table lm_grapheme_table = {{GRAPHEMES, sizeof GRAPHEMES / sizeof *GRAPHEMES}};
const lm_run_table lm_script_table = {{SCRIPTS, sizeof SCRIPTS / sizeof *SCRIPTS}};
const int lm_case_run_count = sizeof lm_case_runs / sizeof *lm_case_runs;
"""


def removed_by(normalizer):
    return set(CHARACTERS) - set(normalizer.normalize_str(ALL))


def matched_by(pattern):
    return set(normalizers.Replace(Regex(f"[^{pattern}]+"), "").normalize_str(ALL))


def cut_from(pre_tokenizer, neighbour):
    """The characters that do not stay in one piece with `neighbour` on both sides."""
    pieces = pre_tokenizer.pre_tokenize_str(neighbour + neighbour.join(ALL) + neighbour)
    return set(CHARACTERS) - {c for piece, _ in pieces if piece[0] == neighbour for c in piece}


def each_normalized(normalizer, prefix="", suffix=""):
    texts = [prefix + character + suffix for character in CHARACTERS[1:]]
    return zip(CHARACTERS[1:], texts, normalizer.normalize_str("\0".join(texts)).split("\0"), strict=True)


def changed_by_normal_forms():
    """U+0345 and U+0334 have the highest and the lowest combining class, so any mark changes places with one."""
    sides = [("\u0345", ""), ("", "\u0334")]
    return {c for side in sides for c, text, result in each_normalized(normalizers.NFKD(), *side) if text != result}


def runs_of(sets):
    """`sets` gives each value's characters. Values are or-ed together."""
    values = [0] * (sys.maxunicode + 1)
    for value, characters in sets:
        for character in characters:
            values[ord(character)] |= value
    starts = [point for point, value in enumerate(values) if point == 0 or value != values[point - 1]]
    return wrapped(f"{point << 11 | values[point]:#010x}," for point in starts)


def numbered(names):
    return [(number, matched_by(rf"\p{{{name}}}")) for number, name in enumerate(names, 1)]


def property_runs():
    flags = [
        cut_from(pre_tokenizers.Digits(individual_digits=True), "a"),
        cut_from(pre_tokenizers.Punctuation(), "a"),
        set(CHARACTERS) - cut_from(pre_tokenizers.Whitespace(), "a"),
        changed_by_normal_forms(),
        removed_by(normalizers.StripAccents()),
    ]
    return runs_of(numbered(CATEGORIES[1:]) + [(1 << bit, flag) for bit, flag in enumerate(flags, 5)])


def cluster_map():
    """A Precompiled map in which each byte but NUL is a key, and stands for x. The library replaces a grapheme cluster
    of up to 5 bytes as a whole, and a longer one by characters, so the number of x shows where clusters end."""
    units = [256 << 10] + [0] * 767
    for byte in range(1, 256):
        units[256 + byte] = ((256 + byte) ^ 512) << 10 | 1 << 8 | byte
    units[512] = 1 << 31
    return struct.pack("<I768I", 4 * 768, *units) + b"x\0"


def grapheme_runs():
    """A character's class shows in whether it keeps a probe in one cluster. U+0300 makes that one longer than 5."""
    normalizer = normalizers.Precompiled(cluster_map())
    characters = [c for c in CHARACTERS[1:] if not "\U00020000" <= c < "\U000e0000" and c < "\U000e1000"]

    def mapped_to(count, before, after, among=characters):
        results = normalizer.normalize_str("\0".join(before + c + after for c in among)).split("\0")
        return {c for c, result in zip(among, results, strict=True) if len(result) == count}

    def joining(before, after, among=characters):
        return mapped_to(len(before + after) + 2, before, after + "\u0300", among)

    joins_previous, joins_next = mapped_to(1, "a", ""), joining("", "\u4e00")
    marks, rest = (
        sorted(joins_previous),
        [c for c in characters if c not in joins_next and not "\uac00" <= c <= "\ud7a3"],
    )
    leading, before_vowel, before_trailing = (joining("", jamo, rest) for jamo in "\u1100\u1161\u11a8")
    flags = [
        mapped_to(2, "", "\u0300\u20d0") | {"\0"},
        joins_previous,
        joins_next,
        joining("", "\u094d\u0915", rest),
        joining("\u0915", "\u0915", marks),
        joining("\u0915\u094d", "\u0915", marks),
        joining("", "\u200d\u2764", rest),
        joining("\u2764", "\u200d\u2764", marks),
        leading,
        before_vowel - leading,
        before_trailing - before_vowel,
    ]
    return runs_of((1 << bit, flag) for bit, flag in enumerate(flags))


def case_runs():
    runs = []
    for character, _, lower in each_normalized(normalizers.Lowercase()):
        point, shift = ord(character), ord(lower[0]) - ord(character)
        if shift == 0:
            continue
        first, last, stride, last_shift = runs[-1] if runs else (0, 0, 1, 0)
        if shift == last_shift and point - last in ((1, 2) if first == last else (stride,)):
            runs[-1] = (first, point, point - last, shift)
        else:
            runs.append((point, point, 1, shift))
    return runs


def wrapped(items):
    return textwrap.fill(" ".join(items), 120, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


def table():
    return TEMPLATE.format(
        properties=property_runs(),
        graphemes=grapheme_runs(),
        scripts=runs_of(numbered(SCRIPTS.split())),
        script_names=wrapped([*(f'"{name}",' for name in SCRIPTS.split()), "NULL,"]),
        cases=wrapped("{{{:#x},{:#x},{},{}}},".format(*run) for run in case_runs()),
    )


if __name__ == "__main__":
    print(table(), end="")
