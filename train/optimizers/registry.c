#include "train/step/method.h"

/* ROW(name) stands for the lm_method called lm_method_name. */
/* clang-format off */
#define REGISTRY(ROW)              \
    ROW(adamw)                     \
    ROW(adam)                      \
    ROW(sgd)                       \
    ROW(adafactor)                 \
    ROW(lion)                      \
    ROW(cautious_adamw)            \
    ROW(ademamix)                  \
    ROW(came)                      \
    ROW(schedule_free_adamw)       \
    ROW(adam8bit)                  \
    ROW(adam8bit_per_layer)        \
    ROW(adam_mini)                 \
    ROW(mars)                      \
    ROW(scale)                     \
    ROW(muon)                      \
    ROW(soap)                      \
    ROW(normuon)                   \
    ROW(galore_adamw)              \
    ROW(galore_adamw8bit)          \
    ROW(galore_adamw8bit_per_layer)\
    ROW(galore_adafactor)          \
    ROW(fira_adamw)                \
    ROW(apollo_adamw)              \
    ROW(ldadam)                    \
    ROW(spam_adamw)                \
    ROW(stable_spam_adamw)         \
    ROW(golore_adamw)              \
    ROW(golore_adamw8bit)          \
    ROW(golore_sgd)                \
    ROW(loro_optimizer)
/* clang-format on */

#define DECLARATION(name) extern const lm_method lm_method_##name;
#define ADDRESS(name) &lm_method_##name,

REGISTRY(DECLARATION)

const lm_method *const lm_methods[] = {REGISTRY(ADDRESS) NULL};
