#include "common/text/unicode/properties.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/text/unicode/table.h"

static uint16_t properties[LM_CODE_POINTS];

void lm_expand_runs(uint16_t *values, lm_run_table table) {
    for (int i = 0; i < table.count; i++) {
        lm_run run = lm_run_at(table, i);
        for (int32_t point = run.first; point < run.end; point++)
            values[point] = (uint16_t)run.value;
    }
}

static void expand_runs(void) {
    lm_expand_runs(properties, lm_property_table);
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
