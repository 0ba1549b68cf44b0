/* Which rank updates what. A projection with all its parts, or a norm's gain, has one owner. The embedding and the head
 * are too large for that, and are split by rows where the method allows. Every rank finds the same answer. */
#pragma once

#include "common/model/parameters.h"

/* Zeroed means that every rank has everything. */
typedef struct {
    int ranks;
    int64_t split_grain;
    int *of_parameter; /* a rank, or -1 where the rows are split */
} lm_owners;

/* A split falls after a multiple of `split_grain` elements; with 0 there is none. */
void lm_owners_choose(lm_owners *owners, const lm_parameters *parameters, int ranks, int64_t split_grain);
void lm_owners_free(lm_owners *owners);

/* The count is 0 if the rank has none of them. */
lm_interval lm_owned_rows(const lm_owners *owners, const lm_parameters *parameters, const lm_parameter *parameter,
                          int rank);
/* The ranks that may have some. */
lm_interval lm_owning_ranks(const lm_owners *owners, const lm_parameters *parameters, const lm_parameter *parameter);
