/* This is the registry that joins the lists of cases into one. */
#include "common/self_test/cases.h"

#include "common/base/memory.h"

const lm_case *lm_case_at(int index) {
    static const lm_case *const subjects[] = {lm_tensor_cases, lm_multi_tensor_cases, lm_linalg_cases, lm_model_cases};
    for (int subject = 0; subject < LM_COUNT_OF(subjects); subject++)
        for (const lm_case *c = subjects[subject]; c->name; c++)
            if (index-- == 0) return c;
    return NULL;
}

const lm_case *lm_case_named(const char *name) {
    const lm_case *c = lm_case_at(0);
    for (int next = 1; c && strcmp(c->name, name) != 0; next++)
        c = lm_case_at(next);
    return c;
}
