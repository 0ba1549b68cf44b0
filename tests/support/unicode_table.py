"""Prints common/text/unicode/table.c from what Hugging Face's library does with each character."""

import sys
import textwrap

from tokenizers import Regex, normalizers, pre_tokenizers

CHARACTERS = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
GROUPS = {"C": "snocf", "L": "ultmo", "M": "nce", "N": "dlo", "P": "cdseifo", "S": "mcko", "Z": "slp"}
CATEGORIES = [group + letter for group, letters in GROUPS.items() for letter in letters]
ALL = "".join(CHARACTERS)
TEMPLATE = """\
/* Made by tests/support/unicode_table.py. The facts are those of the Unicode Character Database. */
#include "common/text/unicode/table.h"

/* clang-format off */
const uint32_t lm_property_runs[] = {{
{runs}
}};

const lm_case_run lm_case_runs[] = {{
{cases}
}};
/* clang-format on */

const int lm_property_run_count = sizeof lm_property_runs / sizeof *lm_property_runs;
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


def property_runs():
    flags = [
        cut_from(pre_tokenizers.Digits(individual_digits=True), "a"),
        cut_from(pre_tokenizers.Punctuation(), "a"),
        set(CHARACTERS) - cut_from(pre_tokenizers.Whitespace(), "a"),
        changed_by_normal_forms(),
        removed_by(normalizers.StripAccents()),
        matched_by(r"\p{Han}"),
    ]
    properties = [0] * (sys.maxunicode + 1)
    for number, name in enumerate(CATEGORIES[1:], 1):
        for character in matched_by(rf"\p{{{name}}}"):
            properties[ord(character)] = number
    for bit, characters in enumerate(flags, 5):
        for character in characters:
            properties[ord(character)] |= 1 << bit
    return [point << 11 | value for point, value in enumerate(properties) if value != properties[point - 1]]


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
        runs=wrapped(f"{run:#010x}," for run in property_runs()),
        cases=wrapped("{{{:#x},{:#x},{},{}}},".format(*run) for run in case_runs()),
    )


if __name__ == "__main__":
    print(table(), end="")
