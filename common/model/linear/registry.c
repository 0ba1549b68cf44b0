/* Every form of linear layer has a row here. ROW(name) stands for lm_form_name, which the form's file defines. */
#include "common/model/linear/linear.h"

/* clang-format off */
#define REGISTRY(ROW) \
    ROW(dense)     \
    ROW(low_rank)  \
    ROW(lora)      \
    ROW(sltrain)   \
    ROW(golore)    \
    ROW(cola)
/* clang-format on */

#define DECLARATION(name) extern const lm_linear_form lm_form_##name;
#define ADDRESS(name) &lm_form_##name,

REGISTRY(DECLARATION)

const lm_linear_form *const lm_linear_forms[] = {REGISTRY(ADDRESS) NULL};

_Static_assert(sizeof lm_linear_forms / sizeof(lm_linear_form *) <= LM_MAX_FORMS + 1, "raise LM_MAX_FORMS");
