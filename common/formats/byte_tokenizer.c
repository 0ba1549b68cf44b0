#include "common/formats/byte_tokenizer.h"

#include "common/base/json.h"

enum { BYTE_VALUES = 256 };

/* A visible byte of Latin-1 stands for itself; the others take the code points from U+0100 on, in order. */
enum { FIRST_STAND_IN = 0x100, LOW_STAND_INS = ' ' + 1, HIGH_STAND_INS = 0xa1 - 0x7f, SOFT_HYPHEN = 0xad };

static int point_of_byte(int byte) {
    if (byte <= ' ') return FIRST_STAND_IN + byte;
    if (byte >= 0x7f && byte <= 0xa0) return FIRST_STAND_IN + LOW_STAND_INS + byte - 0x7f;
    return byte == SOFT_HYPHEN ? FIRST_STAND_IN + LOW_STAND_INS + HIGH_STAND_INS : byte;
}

lm_byte_spelling lm_byte_level_spelling(int byte) {
    int point = point_of_byte(byte);
    if (point < 0x80) return (lm_byte_spelling){{(char)point}};
    return (lm_byte_spelling){{(char)(0xc0 | point >> 6), (char)(0x80 | (point & 0x3f))}};
}

int lm_byte_level_byte(int point) {
    int position = point - FIRST_STAND_IN;
    int byte = position < 0                                ? point
               : position < LOW_STAND_INS                  ? position
               : position < LOW_STAND_INS + HIGH_STAND_INS ? position - LOW_STAND_INS + 0x7f
                                                           : SOFT_HYPHEN;
    return point_of_byte(byte) == point ? byte : -1;
}

static json_t *byte_level(void) {
    return json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false, "trim_offsets", false,
                     "use_regex", false);
}

char *lm_byte_tokenizer_json(void) {
    json_t *vocab = json_object();
    for (int byte = 0; byte < BYTE_VALUES; byte++) {
        lm_byte_spelling spelling = lm_byte_level_spelling(byte);
        json_object_set_new(vocab, spelling.text, json_integer(byte));
    }
    json_t *end =
        json_pack("{si ss sb sb sb sb sb}", "id", BYTE_VALUES, "content", LM_BYTE_TOKENIZER_END, "single_word", false,
                  "lstrip", false, "rstrip", false, "normalized", false, "special", true);
    json_t *model = json_pack("{ss so s[]}", "type", "BPE", "vocab", vocab, "merges");
    json_t *root = json_pack("{ss sn sn s[o] sn so sn so so}", "version", "1.0", "truncation", "padding",
                             "added_tokens", end, "normalizer", "pre_tokenizer", byte_level(), "post_processor",
                             "decoder", byte_level(), "model", model);
    char *text = lm_json_text(root, JSON_INDENT(2));
    json_decref(root);
    return text;
}
