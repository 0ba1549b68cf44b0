/* Gradients on their way to their holders. A unit's travels while the next one's is computed. Where the model's whole
 * gradient is kept, the micro-batches add up in place and only the last is sent. */
#include "common/model/totals.h"
#include "train/parallel/internal.h"

static void add_to_holdings(const lm_parallel *parallel, int unit) {
    const lm_model *model = parallel->model;
    const lm_unit *parameters = &model->parameters.units[unit];
    lm_formula_list formulas = {.device = model->device};
    for (const lm_parameter *p = parameters->first; p < parameters->end; p++) {
        lm_interval span = lm_held_gradient_elements(model, p, model->device->comm->rank);
        lm_tensor held = lm_holding_of(model, p)->gradient;
        if (!held.data || !lm_model_needs_gradient(model, p)) continue;
        lm_tensor summed = lm_cols(model->gradients[unit], span.first, span.count);
        held = lm_cols(held, 0, span.count);
        if (parallel->is_first_batch)
            LM_LIST_FORMULA(&formulas, "held = summed", held, summed);
        else
            LM_LIST_FORMULA(&formulas, "held = held + summed", held, summed);
    }
    lm_formula_list_run(&formulas);
}

/* The one wait for the device that a unit costs. A sum that is not finite stays so for the rest of the pass. */
static void step_if_finite(lm_parallel *parallel, int unit) {
    if (!lm_pass_totals_are_finite(parallel->pass)) return;
    lm_optimizer_step(parallel->optimizer, parallel->step, (lm_interval){unit, 1}, 1);
    parallel->stepped_units++;
}

/* The blocks and the head are taken together, while the embedding's gradient travels. */
static void add_squares(const lm_parallel *parallel, int unit) {
    const lm_model *model = parallel->model;
    if (model->storage.per_layer || unit == 0)
        lm_pass_add_gradient_squares(parallel->pass, (lm_interval){unit, 1});
    else if (unit == 1)
        lm_pass_add_gradient_squares(parallel->pass, (lm_interval){unit, model->parameters.unit_count - unit});
}

static void receive_down_to(lm_parallel *parallel, int lowest) {
    const lm_model *model = parallel->model;
    while (parallel->unreceived > lowest) {
        int unit = --parallel->unreceived;
        model->device->wait_collectives(model->device, parallel->gradient_tickets[unit]);
        add_to_holdings(parallel, unit);
        if (parallel->is_last_batch) add_squares(parallel, unit);
        if (model->storage.per_layer) step_if_finite(parallel, unit);
    }
}

void lm_receive_gradients(lm_parallel *parallel) {
    receive_down_to(parallel, parallel->unsent);
}

void lm_open_gradients(lm_parallel *parallel, int unit) {
    const lm_model *model = parallel->model;
    if (lm_gradients_take_turns(model)) {
        for (int sent = parallel->unsent; sent < parallel->unreceived; sent++)
            if (lm_unit_buffer(model, sent) == lm_unit_buffer(model, unit)) receive_down_to(parallel, sent);
    }
    if (!parallel->pass->starts_gradients || !lm_pass_needs_zeros(parallel->pass, unit)) return;
    lm_transfer_list list = lm_list_transfers(parallel, unit, LM_GRADIENTS);
    for (const lm_collective *transfer = list.first; transfer < list.first + list.count; transfer++)
        model->device->fill(model->device, transfer->x, 0);
}

void lm_send_gradients(lm_parallel *parallel, int unit) {
    if (!parallel->is_last_batch && !lm_gradients_take_turns(parallel->model)) return;
    parallel->gradient_tickets[unit] = lm_start_transfers(parallel, unit, LM_GRADIENTS);
    parallel->unsent = unit;
}
