/* This module allocates host memory for bookkeeping. Running out ends the process with one line and status 1, so
 * callers check nothing; a size that comes from a file or a flag is checked against a stated limit before it gets here.
 * Tensors come from the memory plan instead, which reports a shortage as an error. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

#define LM_NEVER_NULL __attribute__((returns_nonnull, warn_unused_result))
#define LM_COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* lm_alloc gives zeroed memory. The caller releases all of these with free(). */
void *lm_alloc(int64_t count, size_t item_bytes) LM_NEVER_NULL;
char *lm_format(const char *format, ...) LM_PRINTF(1) LM_NEVER_NULL;

/* This allocates a table that is read at random, in huge pages where the system has them, which spares the TLB. Every
 * byte is `fill`. */
void *lm_alloc_table(size_t bytes, uint8_t fill) LM_NEVER_NULL;

/* This grows the array to hold `needed` items, doubling *capacity. New items are not zeroed. */
void *lm_grow(void *items, int64_t *capacity, int64_t needed, size_t item_bytes) LM_NEVER_NULL;

/* This frees a large buffer that is rarely needed. After a plain free(), glibc would keep all later allocations up to
 * its size in the heap, and the process would stay larger than one that never had the buffer. */
void lm_free_large(void *buffer);

/* This returns the most memory that this process has had resident. */
int64_t lm_peak_resident_bytes(void);
