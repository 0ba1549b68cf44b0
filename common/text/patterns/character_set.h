/* A character set holds code points, as ranges. */
#pragma once

#include "common/base/buffers.h"

typedef struct {
    int32_t first, end;
} lm_range;

/* A zeroed set is empty, and the owner frees its `ranges`. They may overlap and are in no order, until lm_set_tidy. */
typedef struct {
    lm_range *ranges;
    int64_t count, capacity;
} lm_character_set;

void lm_set_add(lm_character_set *set, int32_t first, int32_t last);
void lm_set_add_whitespace(lm_character_set *set);
/* This adds what \p{name} matches, and returns false if the name is not known. Beside the general categories and Han
 * there are the sets of the pre-tokenizers: _digit, _punctuation and _word. */
bool lm_set_add_property(lm_character_set *set, lm_span name);

/* This sorts and joins the ranges. */
void lm_set_tidy(lm_character_set *set);
void lm_set_invert(lm_character_set *set);

/* These two leave `other` empty. */
void lm_set_unite(lm_character_set *set, lm_character_set *other);
void lm_set_intersect(lm_character_set *set, lm_character_set *other);

bool lm_set_has(const lm_character_set *set, int32_t point);
