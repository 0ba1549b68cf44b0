/* Many methods share these running averages of the gradient: Adam's two moments with their step, in the forms that the
 * methods' authors use, and the momentum of --beta1. With b1 = 1 - beta1^t and b2 = 1 - beta2^t, Adam moves the weight
 * by -h D, where h is the step size and D the direction. */
#pragma once

#include "train/step/method.h"

typedef enum {
    LM_ADAM_TORCH,        /* D = M / (sqrt(V / b2) + eps) and h = lr / b1. The weight decays before it moves. */
    LM_ADAM_HUGGING_FACE, /* D = M / (sqrt(V) + eps) and h = lr sqrt(b2) / b1. The weight decays after it moves. */
    LM_ADAM_BITSANDBYTES, /* D and h are PyTorch's, but the weight decays after it moves. */
} lm_adam_form;

typedef struct {
    lm_adam_form form;
    lm_tensor m, v;
    lm_tensor m_scales, v_scales; /* These are present only if m and v are 8-bit codes. */
} lm_moments;

/* A formula of LM_COMPUTE can include this text to update m and v from the gradient g. */
#define LM_MOMENTS_FORMULA "m = m + (1 - beta1) * (g - m);  v = beta2 * v + (1 - beta2) * g * g;"

/* Checkpoints have PyTorch's names for the states. */
#define LM_FIRST_MOMENT_NAME "exp_avg"
#define LM_SECOND_MOMENT_NAME "exp_avg_sq"
#define LM_SLOW_MOMENT_NAME "exp_avg_slow"
#define LM_MOMENTUM_NAME "momentum_buffer"

/* This declares fp32 moments with the shape of `like`. */
void lm_moments_declare(lm_moments *moments, lm_slot *slot, lm_adam_form form, lm_tensor like);
/* This declares moments that are 8-bit codes, unless the tensor has fewer than 4,096 elements. */
void lm_moments_declare_8bit(lm_moments *moments, lm_slot *slot, lm_adam_form form, lm_tensor like);

/* This takes the form's whole step, with decoupled weight decay. */
void lm_moments_update(const lm_moments *moments, lm_slot *slot, const lm_step *step);

/* A method that changes the step calls this first, and then one of the next two functions. It advances the slot's
 * counter t, and returns h. */
double lm_moments_advance(const lm_moments *moments, lm_slot *slot, const lm_step *step);
/* This updates the moments from the gradient g, and sets `direction` to D. With fp32 moments, `direction` may be g. */
void lm_moments_direction(const lm_moments *moments, const lm_slot *slot, const lm_step *step, lm_tensor direction,
                          lm_tensor g);
/* This updates the moments from the slot's gradient and sets W = decay W - step_size D, in one fused kernel. */
void lm_moments_move(const lm_moments *moments, lm_slot *slot, const lm_step *step, double decay, double step_size);

/* A method with 8-bit moments has these as an option group, as its `check` and as its `split_grain`. */
extern const lm_option_group lm_8bit_option_group;
LM_CHECKED lm_status lm_8bit_check(const lm_setup *setup, lm_error *err);
int64_t lm_8bit_split_grain(void);

/* 8-bit GaLore and GoLore have the form and the default epsilon of their fp32 forms, so that a comparison with those
 * measures the 8 bits alone. Under --bitsandbytes_eps they have those of their authors' 8-bit programs. */
lm_adam_form lm_8bit_projected_form(void);
double lm_8bit_projected_eps(void);

/* SGD, Adafactor and SCALE share --beta1. lm_momentum returns it, and at 0 they keep no momentum. */
extern const lm_option_group lm_momentum_option_group;
double lm_momentum(void);
