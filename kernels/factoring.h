/* What the back ends' factorisations share. */
#pragma once

#include "kernels/device.h"

#define LM_QR_NEGLIGIBLE 1e-7 /* see lm_qr_job */

/* k. */
static inline int64_t lm_svd_count(const lm_svd_job *job) {
    int64_t count = job->left.data ? job->left.cols : job->right.rows;
    assert(count > 0 && count <= lm_min(job->x.rows, job->x.cols));
    assert(!job->left.data || job->left.rows == job->x.rows);
    assert(!job->right.data || (job->right.rows == count && job->right.cols == job->x.cols));
    return count;
}

/* Whether to find the left vectors, and the right ones from them: the shorter come first, or else the wanted. */
static inline bool lm_svd_left_first(const lm_svd_job *job) {
    return job->x.rows < job->x.cols || (job->x.rows == job->x.cols && !job->right.data);
}
