#include "common/text/unicode/properties.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/text/unicode/table.h"

static uint16_t properties[LM_CODE_POINTS];

static void expand_runs(void) {
    uint32_t end = LM_CODE_POINTS;
    for (int run = lm_property_run_count - 1; run >= 0; run--) {
        uint32_t first = lm_property_runs[run] >> LM_PROPERTY_BITS;
        for (uint32_t point = first; point < end; point++)
            properties[point] = lm_property_runs[run] & ((1u << LM_PROPERTY_BITS) - 1);
        end = first;
    }
}

const uint16_t *lm_character_properties(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, expand_runs);
    return properties;
}

static int compare_with_run(const void *key, const void *item) {
    const int32_t *point = key;
    const lm_case_run *run = item;
    return (*point > run->last) - (*point < run->first);
}

int32_t lm_lower_case(int32_t point) {
    if (point < 0x80) return point >= 'A' && point <= 'Z' ? point + ('a' - 'A') : point;
    const lm_case_run *run = bsearch(&point, lm_case_runs, (size_t)lm_case_run_count, sizeof *run, compare_with_run);
    return run && (point - run->first) % run->stride == 0 ? point + run->shift : point;
}
