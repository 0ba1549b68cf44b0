/* Cases for singular vectors and QR. */
#include "train/self_test/cases.h"

const lm_case lm_factoring_cases[] = {
    {NULL},
};
