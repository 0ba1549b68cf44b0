#include "train/parallel/accumulation.h"

#include "kernels/random.h"

/* Each rank rounds its own terms with draws of its own, so that the errors cancel in the sum over the ranks. */
enum { ALL_RANKS = -1 };
/* The optimizer's roundings take the stream of their step, and no step has this number. */
enum { GRADIENT_STREAM = -1 };

static lm_rounding rounding_of(const lm_shards *shards, const lm_parameter *p, lm_accumulation at, int rank,
                               lm_interval span) {
    uint64_t key = lm_random_bits(lm_named_key(shards->model->seed, LM_RANDOM_ROUNDING, p->name), GRADIENT_STREAM);
    key = lm_random_bits(lm_random_bits(key, (uint64_t)at.step), (uint64_t)at.micro_batch);
    return (lm_rounding){true, lm_random_bits(key, (uint64_t)rank), span.first - p->gradient_offset};
}

static void list_move(lm_formula_list *list, lm_tensor to, lm_tensor from, bool adds, lm_rounding rounding) {
    if (adds)
        LM_LIST_FORMULA(list, "to = to + from", to, from);
    else
        LM_LIST_FORMULA(list, "to = from", to, from);
    if (to.dtype != LM_BF16 || list->device->failure) return;
    lm_formula *formula = &list->formulas[list->count - 1];
    for (int i = 0; i < LM_FORMULA_TENSORS; i++)
        if (formula->tensors[i].data == to.data) formula->roundings[i] = rounding;
}

/* A span counts the elements of the unit's `gradients`. The next functions give it in each buffer. */

static lm_interval whole_span(const lm_parameter *p) {
    lm_region region = lm_gradient_region(p);
    return (lm_interval){p->gradient_offset, p->bases ? region.rows * region.stride : lm_extent(p)};
}

static lm_interval owned_span(const lm_shards *shards, const lm_parameter *p) {
    return lm_owned_gradient_elements(shards, p, shards->model->device->comm->rank);
}

static lm_interval kept_span(const lm_shards *shards, const lm_parameter *p) {
    return lm_shards_split_gradients(shards) ? owned_span(shards, p) : whole_span(p);
}

static lm_tensor computed(const lm_parameter *p, lm_interval span) {
    return lm_cols(p->unit->gradients, span.first, span.count);
}

static lm_tensor kept(const lm_shards *shards, const lm_parameter *p, lm_interval span) {
    lm_tensor local = lm_local_shard_of(shards, p)->gradient;
    return local.data ? lm_cols(local, span.first - kept_span(shards, p).first, span.count) : computed(p, span);
}

static lm_tensor sent(const lm_shards *shards, const lm_parameter *p, lm_interval span) {
    return lm_cols(lm_sent_gradients(shards, p->unit), span.first + lm_sent_gradient_shift(shards, p), span.count);
}

/* Each term has a stream of draws, in which the strips follow each other. */
void lm_accumulation_keep_strip(const lm_shards *shards, lm_strip strip, lm_accumulation at) {
    const lm_parameter *p = strip.parameter;
    lm_tensor whole = lm_local_gradient(shards, p);
    lm_tensor to = lm_cols(lm_rows(whole, strip.first_row, strip.values.rows), strip.first_col, strip.values.cols);
    lm_rounding rounding = rounding_of(shards, p, at, ALL_RANKS, whole_span(p));
    rounding.key = lm_random_bits(rounding.key, (uint64_t)strip.term);
    rounding.first_draw = strip.first_row * whole.cols + strip.first_col * whole.rows;
    lm_formula_list list = {.device = shards->model->device};
    list_move(&list, to, strip.values, at.micro_batch > 0 || strip.term > 0, rounding);
    lm_formula_list_run(&list);
}

void lm_accumulation_skip_strips(const lm_shards *shards, const lm_unit *unit, lm_accumulation at) {
    lm_device *device = shards->model->device;
    for (const lm_parameter *p = unit->first; p < unit->end && at.micro_batch == 0; p++)
        if (p->requires_grad && p->strip_elements > 0) device->fill(device, lm_local_gradient(shards, p), 0);
}

void lm_accumulation_keep(const lm_shards *shards, const lm_unit *unit, lm_accumulation at) {
    lm_formula_list list = {.device = shards->model->device};
    for (const lm_parameter *p = unit->first; p < unit->end; p++) {
        lm_interval span = whole_span(p);
        if (lm_is_computed_whole(p) && lm_local_shard_of(shards, p)->gradient.data)
            list_move(&list, kept(shards, p, span), computed(p, span), at.micro_batch > 0,
                      rounding_of(shards, p, at, list.device->comm->rank, span));
    }
    lm_formula_list_run(&list);
}

void lm_accumulation_hand_back(const lm_shards *shards, const lm_unit *unit) {
    lm_formula_list list = {.device = shards->model->device};
    for (const lm_parameter *p = unit->first; p < unit->end; p++) {
        lm_interval span = kept_span(shards, p);
        if (lm_is_computed_whole(p) && span.count > 0 && lm_local_shard_of(shards, p)->gradient.data)
            list_move(&list, computed(p, span), kept(shards, p, span), true, (lm_rounding){0});
    }
    lm_formula_list_run(&list);
}

void lm_accumulation_prepare_sending(const lm_shards *shards, const lm_unit *unit, lm_accumulation at) {
    lm_formula_list list = {.device = shards->model->device};
    for (const lm_parameter *p = unit->first; p < unit->end && shards->storage.reduces_bf16; p++) {
        lm_interval span = whole_span(p);
        if (p->requires_grad)
            list_move(&list, sent(shards, p, span), computed(p, span), false,
                      rounding_of(shards, p, at, list.device->comm->rank, span));
    }
    lm_formula_list_run(&list);
}

void lm_accumulation_receive(const lm_shards *shards, const lm_unit *unit, lm_accumulation at, bool adds) {
    lm_formula_list list = {.device = shards->model->device};
    for (const lm_parameter *p = unit->first; p < unit->end; p++) {
        lm_interval span = owned_span(shards, p);
        if (!lm_is_computed_whole(p) || span.count == 0) continue;
        lm_tensor to = kept(shards, p, span), from = sent(shards, p, span);
        if (to.data != from.data) list_move(&list, to, from, adds, rounding_of(shards, p, at, ALL_RANKS, span));
    }
    lm_formula_list_run(&list);
}
