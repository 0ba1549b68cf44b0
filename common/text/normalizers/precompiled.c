/* SentencePiece's character map is applied as Hugging Face applies it. The map is base64 of: a uint32 size, a
 * Darts-clone trie of that many bytes, and NUL-terminated replacements. */
#include <stdlib.h>

#include "common/text/components.h"
#include "common/text/unicode/graphemes.h"
#include "common/text/unicode/utf8.h"

enum {
    MAX_WHOLE_CLUSTER_BYTES = 5, /* A longer grapheme cluster is mapped a character at a time. */
    MAX_REPLACEMENT_BYTES = 255,
};

typedef struct {
    lm_text blob;
    const uint8_t *units;
    uint32_t unit_count;
    lm_span replacements;
    bool keeps_printable_ascii;
} character_map;

static uint32_t unit_at(const character_map *map, uint32_t index) {
    uint32_t unit;
    memcpy(&unit, map->units + sizeof unit * index, sizeof unit);
    return unit;
}

/* A unit is either bit 31 and a replacement's position, or a label (bits 0-7), "a key ends here" (bit 8) and the
 * offset that leads to its children. */
static const uint32_t VALUE_BIT = 1u << 31, KEY_ENDS_BIT = 1u << 8, LONG_OFFSET_BIT = 1u << 9;

static uint32_t children_of(uint32_t index, uint32_t unit) {
    return index ^ (unit >> 10 << (unit & LONG_OFFSET_BIT ? 8 : 0));
}

/* This returns the replacement for the shortest key that `text` starts with, or NULL. It then stands for all of `text`,
 * which is how Hugging Face comes to drop the accent after a character that is itself mapped. */
static const char *look_up(const character_map *map, lm_span text) {
    if (map->unit_count == 0) return NULL;
    uint32_t index = children_of(0, unit_at(map, 0));
    for (int64_t i = 0; i < text.bytes && text.data[i]; i++) {
        index ^= text.data[i];
        if (index >= map->unit_count) return NULL;
        uint32_t unit = unit_at(map, index);
        if ((unit & (VALUE_BIT | 0xff)) != text.data[i]) return NULL;
        index = children_of(index, unit);
        if (unit & KEY_ENDS_BIT) return (const char *)map->replacements.data + (unit_at(map, index) & ~VALUE_BIT);
    }
    return NULL;
}

static bool append_replacement(lm_text *out, const character_map *map, lm_span text) {
    const char *replacement = look_up(map, text);
    if (replacement) lm_text_append(out, replacement, (int64_t)strlen(replacement));
    return replacement != NULL;
}

static void map_cluster(lm_text *out, const character_map *map, lm_span cluster) {
    bool several = cluster.bytes > lm_utf8_length(cluster.data[0]);
    if (several && cluster.bytes <= MAX_WHOLE_CLUSTER_BYTES && append_replacement(out, map, cluster)) return;
    for (int64_t at = 0; at < cluster.bytes;) {
        lm_span character = {cluster.data + at, lm_utf8_length(cluster.data[at])};
        if (!append_replacement(out, map, character)) lm_text_append(out, character.data, character.bytes);
        at += character.bytes;
    }
}

/* This returns the end of the printable ASCII from `start`, less a last character that a combining mark might
 * follow. */
static int64_t plain_end(lm_span text, int64_t start) {
    int64_t end = start;
    for (; end + 8 <= text.bytes; end += 8) {
        uint64_t word = lm_load8(text.data + end);
        if (lm_mark_below_or_non_ascii(word, ' ') | lm_mark_equal(word, 0x7f)) break;
    }
    while (end < text.bytes && text.data[end] >= ' ' && text.data[end] < 0x7f)
        end++;
    return end > start && end < text.bytes && text.data[end] >= 0x80 ? end - 1 : end;
}

static bool apply(lm_text *out, lm_search *search, const void *state, lm_span text) {
    (void)search;
    const character_map *map = state;
    for (int64_t at = 0, end; at < text.bytes; at = end) {
        end = map->keeps_printable_ascii ? plain_end(text, at) : at;
        if (end > at) {
            lm_text_append(out, text.data + at, end - at);
        } else {
            end = lm_grapheme_end(text, at);
            map_cluster(out, map, lm_span_part(text, at, end));
        }
    }
    return true; /* The library takes no note of what the map deletes at the start. */
}

static bool decode_base64(lm_text *out, lm_span text) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    while (text.bytes > 0 && text.data[text.bytes - 1] == '=')
        text.bytes--;
    uint8_t *bytes = lm_text_reserve(out, text.bytes);
    uint32_t bits = 0;
    for (int64_t i = 0, bit_count = 0; i < text.bytes; i++) {
        const char *digit = memchr(digits, text.data[i], sizeof digits - 1);
        if (!digit) return false;
        bits = bits << 6 | (uint32_t)(digit - digits);
        bit_count += 6;
        if (bit_count < 8) continue;
        bit_count -= 8;
        bytes[out->bytes++] = (uint8_t)(bits >> bit_count);
    }
    bytes[out->bytes] = '\0'; /* It ends the last replacement, whatever the file holds. */
    return true;
}

static bool replacements_are_sound(lm_span all) {
    int64_t start = 0;
    for (int64_t at = 0, length; at < all.bytes; at += length) {
        length = lm_utf8_check(all.data + at, all.data + all.bytes);
        if (all.data[at] == '\0') start = at + 1;
        if (length < 0 || at + length - start > MAX_REPLACEMENT_BYTES) return false;
    }
    return true;
}

/* Every key must end at the start of a character among the replacements; look_up relies on it. */
static bool keys_are_sound(const character_map *map) {
    for (uint32_t index = 0; index < map->unit_count; index++) {
        uint32_t unit = unit_at(map, index), leaf = children_of(index, unit);
        if ((unit & VALUE_BIT) || !(unit & KEY_ENDS_BIT)) continue;
        if (leaf >= map->unit_count) return false;
        uint32_t position = unit_at(map, leaf) & ~VALUE_BIT;
        if (position >= map->replacements.bytes || lm_utf8_continues(map->replacements.data[position])) return false;
    }
    return true;
}

static bool unpack(character_map *map, lm_span base64) {
    uint32_t trie_bytes;
    if (!decode_base64(&map->blob, base64)) return false;
    if (map->blob.bytes == 0) return true; /* This is SentencePiece's "identity" rule. */
    if (map->blob.bytes < 4) return false;
    memcpy(&trie_bytes, map->blob.data, sizeof trie_bytes);
    if (trie_bytes % 4 != 0 || trie_bytes > map->blob.bytes - 4) return false;
    map->units = map->blob.data + 4;
    map->unit_count = trie_bytes / 4;
    map->replacements = (lm_span){map->units + trie_bytes, map->blob.bytes - 4 - trie_bytes};
    return replacements_are_sound(map->replacements) && keys_are_sound(map);
}

static lm_status load(void **state, json_t *json, lm_error *err) {
    character_map *map = *state = lm_alloc(1, sizeof *map);
    json_t *base64 = json_object_get(json, "precompiled_charsmap");
    if (!(json_is_string(base64) || json_is_null(base64)) || !unpack(map, lm_json_span(base64)))
        return lm_refuse(err, "precompiled_charsmap " LM_DAMAGED);
    map->keeps_printable_ascii = true;
    for (uint8_t byte = ' '; byte < 0x7f; byte++)
        if (look_up(map, (lm_span){&byte, 1})) map->keeps_printable_ascii = false;
    return LM_OK;
}

static void release(void *state) {
    character_map *map = state;
    free(map->blob.data);
    free(map);
}

const lm_normalizer_kind lm_precompiled = {{"Precompiled", load, release}, apply};
