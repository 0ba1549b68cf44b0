#include "train/optimizers/parts/moments.h"

#include <math.h>

enum { FEWEST_8BIT_ELEMENTS = 4096, BLOCK_MULTIPLE = 256 };

static struct eight_bit_options {
    int64_t adam8bit_block_size;
    bool bitsandbytes_eps;
} eight_bit;

static const lm_option eight_bit_table[] = {
    {LM_OPTION(struct eight_bit_options, adam8bit_block_size, LM_OPT_COUNT), "2048",
     "the number of values that share one quantization scale; bitsandbytes uses 256 since version 0.44",
     .min = BLOCK_MULTIPLE, .max = 2048, .shapes_result = true},
    {LM_OPTION(struct eight_bit_options, bitsandbytes_eps, LM_OPT_SWITCH), NULL,
     "8-bit GaLore and GoLore: use an epsilon of 1e-8, added after the bias correction, as their authors' code does",
     .shapes_result = true},
    {NULL},
};

const lm_option_group lm_8bit_option_group = {"8-bit optimizers", eight_bit_table, &eight_bit};

lm_status lm_8bit_check(const lm_setup *setup, lm_error *err) {
    (void)setup;
    if (eight_bit.adam8bit_block_size % BLOCK_MULTIPLE == 0) return LM_OK;
    return lm_refuse(err, "--adam8bit_block_size: it is not a multiple of %d; give 2048 or 256", BLOCK_MULTIPLE);
}

int64_t lm_8bit_split_grain(void) {
    return eight_bit.adam8bit_block_size;
}

lm_adam_form lm_8bit_projected_form(void) {
    return eight_bit.bitsandbytes_eps ? LM_ADAM_BITSANDBYTES : LM_ADAM_HUGGING_FACE;
}

double lm_8bit_projected_eps(void) {
    return eight_bit.bitsandbytes_eps ? 1e-8 : 1e-6;
}

static void declare_pair(lm_moments *moments, lm_slot *slot, lm_adam_form form, lm_dtype dtype, lm_tensor like) {
    moments->form = form;
    lm_declare_moment(slot, &moments->m, LM_FIRST_MOMENT_NAME, dtype, like.rows, like.cols);
    lm_declare_moment(slot, &moments->v, LM_SECOND_MOMENT_NAME, dtype, like.rows, like.cols);
}

void lm_moments_declare(lm_moments *moments, lm_slot *slot, lm_adam_form form, lm_tensor like) {
    declare_pair(moments, slot, form, LM_F32, like);
}

void lm_moments_declare_8bit(lm_moments *moments, lm_slot *slot, lm_adam_form form, lm_tensor like) {
    int64_t elements = like.rows * like.cols;
    lm_region whole = slot->parameter->region;
    int64_t unsplit = slot->is_target ? elements : whole.rows * whole.cols;
    lm_dtype dtype = unsplit >= FEWEST_8BIT_ELEMENTS ? LM_U8 : LM_F32;
    declare_pair(moments, slot, form, dtype, like);
    if (dtype == LM_F32) return;
    int64_t blocks = lm_ceil_div(elements, eight_bit.adam8bit_block_size);
    lm_declare_moment(slot, &moments->m_scales, LM_FIRST_MOMENT_NAME "_scales", LM_F32, 1, blocks);
    lm_declare_moment(slot, &moments->v_scales, LM_SECOND_MOMENT_NAME "_scales", LM_F32, 1, blocks);
    lm_keep_fp32(slot, &moments->m_scales);
    lm_keep_fp32(slot, &moments->v_scales);
}

static double root_of_b2(const lm_slot *slot, const lm_step *step) {
    return sqrt(1 - pow(step->options->adam_beta2, (double)slot->steps));
}

double lm_moments_advance(const lm_moments *moments, lm_slot *slot, const lm_step *step) {
    double b1 = 1 - pow(step->options->adam_beta1, (double)++slot->steps);
    return step->lr / b1 * (moments->form == LM_ADAM_HUGGING_FACE ? root_of_b2(slot, step) : 1);
}

static lm_adam_job job_for(const lm_moments *moments, const lm_slot *slot, const lm_step *step) {
    return (lm_adam_job){.m = moments->m,
                         .v = moments->v,
                         .beta1 = step->options->adam_beta1,
                         .beta2 = step->options->adam_beta2,
                         .root_scale = moments->form == LM_ADAM_HUGGING_FACE ? 1 : 1 / root_of_b2(slot, step),
                         .eps = step->options->adam_eps};
}

static void run_8bit(const lm_moments *moments, lm_device *device, lm_adam_job job) {
    device->adam_8bit(device,
                      &(lm_adam_8bit_job){job, moments->m_scales, moments->v_scales, eight_bit.adam8bit_block_size}, 1);
}

void lm_moments_direction(const lm_moments *moments, const lm_slot *slot, const lm_step *step, lm_tensor direction,
                          lm_tensor g) {
    lm_adam_job job = job_for(moments, slot, step);
    if (moments->m.dtype == LM_U8) {
        job.weight = direction;
        job.gradient = g;
        job.gradient_scale = 1;
        job.step_size = -1;
        run_8bit(moments, step->device, job);
        return;
    }
    lm_tensor m = job.m, v = job.v;
    double beta1 = job.beta1, beta2 = job.beta2, root_scale = job.root_scale, eps = job.eps;
    LM_COMPUTE(step->device, LM_MOMENTS_FORMULA "direction = m / (root_scale * sqrt(v) + eps)", direction, g, m, v,
               beta1, beta2, root_scale, eps);
}

void lm_moments_move(const lm_moments *moments, lm_slot *slot, const lm_step *step, double decay, double step_size) {
    lm_adam_job job = job_for(moments, slot, step);
    job.weight = slot->weight;
    job.rounded = lm_slot_take_rounded(slot);
    job.gradient = slot->raw_gradient;
    job.gradient_scale = slot->gradient_scale;
    job.decay = decay;
    job.step_size = step_size;
    if (moments->m.dtype == LM_U8)
        run_8bit(moments, step->device, job);
    else
        step->device->adam(step->device, &job, 1);
}

void lm_moments_update(const lm_moments *moments, lm_slot *slot, const lm_step *step) {
    double h = lm_moments_advance(moments, slot, step);
    lm_moments_move(moments, slot, step, step->decay, moments->form == LM_ADAM_TORCH ? h : step->decay * h);
}

static struct momentum_options { double beta1; } momentum;

static const lm_option momentum_table[] = {
    {LM_OPTION(struct momentum_options, beta1, LM_OPT_REAL), "0",
     "the momentum coefficient; 0 means no momentum. SCALE's default is 0.9", .max = 0.999999, .shapes_result = true},
    {NULL},
};

const lm_option_group lm_momentum_option_group = {"SGD, Adafactor, GaLore with Adafactor, and SCALE", momentum_table,
                                                  &momentum};

double lm_momentum(void) {
    return momentum.beta1;
}
