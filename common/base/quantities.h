/* Numbers as people read them. */
#pragma once

typedef struct {
    char text[32];
} lm_short_text;

lm_short_text lm_count_text(double count);      /* 1.50M */
lm_short_text lm_bytes_text(double bytes);      /* 2.3 GiB */
lm_short_text lm_duration_text(double seconds); /* 1h02m */
