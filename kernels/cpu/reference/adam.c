/* These loops specify Adam's step, with fp32 and with 8-bit moments. */
#include "kernels/cpu/reference/reference.h"

#include "kernels/codebook.h"

/* This updates one element's moments, and stores its new weight. */
static void step_element(const lm_adam_job *job, int64_t r, int64_t c, double gradient, float *m, float *v) {
    double g = job->gradient_scale * gradient;
    *m = (float)(job->beta1 * *m + (1 - job->beta1) * g);
    *v = (float)(job->beta2 * *v + (1 - job->beta2) * g * g);
    double direction = *m / (job->root_scale * sqrt((double)*v) + job->eps);
    double weight = (job->decay == 0 ? 0 : job->decay * get(job->weight, r, c)) - job->step_size * direction;
    set_rounded(job->weight, job->weight_rounding, r, c, weight);
    if (job->rounded.data) set(job->rounded, r, c, weight);
}

static void adam(lm_device *device, const lm_adam_job *jobs, int64_t count) {
    (void)device;
    for (const lm_adam_job *job = jobs; job < jobs + count; job++)
        FOR_EACH(r, c, job->weight) {
            float m = (float)get(job->m, r, c), v = (float)get(job->v, r, c);
            step_element(job, r, c, get(job->gradient, r, c), &m, &v);
            set_rounded(job->m, job->m_rounding, r, c, m);
            set_rounded(job->v, job->v_rounding, r, c, v);
        }
}

static int stochastic_code(const float *book, bool is_signed, double value, double draw) {
    int zero = lm_zero_code(is_signed), code = zero;
    while (code < LM_CODES - 2 && book[code + 1] <= fabs(value))
        code++;
    code += (fabs(value) - book[code]) / ((double)book[code + 1] - book[code]) + draw >= 1;
    return value < 0 ? (int)lm_max(zero - (code - zero), 0) : (int)lm_max(code, LM_LOWEST_V_CODE);
}

static void store_block(lm_tensor codes, lm_rounding rounding, lm_tensor scale, const float *book, const float *moments,
                        lm_interval span) {
    double largest = 0;
    for (int64_t i = 0; i < span.count; i++)
        largest = fmax(largest, fabsf(moments[i]));
    set(scale, 0, 0, largest);
    for (int64_t i = 0, at = span.first; i < span.count; i++, at++) {
        int64_t draw = rounding.first_draw + at;
        set(codes, at / codes.cols, at % codes.cols,
            stochastic_code(book, book[0]<0, largest> 0 ? moments[i] / largest : 0,
                            lm_code_draw(lm_rounding_key(rounding.key, draw), (uint32_t)draw)));
    }
}

static void run_8bit_job(const lm_adam_8bit_job *job) {
    const lm_adam_job *whole = &job->adam;
    int64_t cols = whole->weight.cols, count = whole->weight.rows * cols;
    float m_book[LM_CODES], v_book[LM_CODES], m[LM_LARGEST_CODE_BLOCK] = {0}, v[LM_LARGEST_CODE_BLOCK] = {0};
    lm_codebook(m_book, true);
    lm_codebook(v_book, false);
    for (int64_t block = 0; block * job->block < count; block++) {
        lm_interval span = {block * job->block, lm_min(job->block, count - block * job->block)};
        for (int64_t i = 0; i < span.count; i++) {
            int64_t r = (span.first + i) / cols, c = (span.first + i) % cols;
            float g = (float)get(whole->gradient, r, c);
            m[i] = (float)(m_book[(int)get(whole->m, r, c)] * get(job->m_scales, 0, block));
            v[i] = (float)(v_book[(int)get(whole->v, r, c)] * get(job->v_scales, 0, block));
            if (!isfinite(g)) g = m[i] = v[i] = 0;
            step_element(whole, r, c, g, &m[i], &v[i]);
        }
        store_block(whole->m, whole->m_rounding, lm_cols(job->m_scales, block, 1), m_book, m, span);
        store_block(whole->v, whole->v_rounding, lm_cols(job->v_scales, block, 1), v_book, v, span);
    }
}

static void adam_8bit(lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
    (void)device;
    for (int64_t i = 0; i < count; i++)
        run_8bit_job(&jobs[i]);
}

void lm_reference_install_adam(lm_device *device) {
    device->adam = adam;
    device->adam_8bit = adam_8bit;
}
