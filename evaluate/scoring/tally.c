#include "evaluate/scoring/tally.h"

#include <float.h>
#include <math.h>

#include "kernels/counts.h"

static void add(lm_loss_sum *sum, const double *losses, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        sum->loss += losses[i];
    sum->targets += count;
}

static double mean_of(lm_loss_sum sum) {
    return sum.loss / (double)sum.targets;
}

static void end_unit(lm_tally *tally) {
    lm_loss_sum unit = tally->unit;
    if (unit.targets == 0) return;
    if (tally->units++ == 0) tally->shift = mean_of(unit);
    double n = (double)unit.targets, r = unit.loss - tally->shift * n;
    tally->sum_rr += r * r;
    tally->sum_rn += r * n;
    tally->sum_nn += n * n;
    tally->total.loss += unit.loss;
    tally->total.targets += unit.targets;
    tally->unit = (lm_loss_sum){0};
}

/* A stream's row may have targets in several documents. */
static lm_status add_to_units(lm_tally *tally, const lm_passage *passage, const double *losses, lm_error *err) {
    lm_corpus *corpus = tally->cutter->corpus;
    for (int64_t at = passage->place, end = at + passage->scored; at < end; at = tally->unit_end) {
        if (at >= tally->unit_end) {
            int64_t document;
            end_unit(tally);
            tally->unit_end = end;
            if (corpus->documents > 0) {
                LM_TRY(lm_corpus_find_document(corpus, &document, at, err));
                LM_TRY(lm_corpus_document_starts(corpus, &tally->unit_end, document + 1, 1, err));
            }
        }
        add(&tally->unit, losses + (at - passage->place), lm_min(end, tally->unit_end) - at);
    }
    return LM_OK;
}

/* A batch of empty documents has no mean, and is left out. */
static void end_batch(lm_tally *tally) {
    if (tally->batch.targets == 0) return;
    tally->batch_means += mean_of(tally->batch);
    tally->batches++;
    tally->batch = (lm_loss_sum){0};
}

static void add_to_batch(lm_tally *tally, const lm_passage *passage, const double *losses) {
    int64_t index = passage->row / tally->cutter->spec.legacy_rows;
    if (index != tally->batch_index) end_batch(tally);
    tally->batch_index = index;
    add(&tally->batch, losses, passage->scored);
}

lm_status lm_tally_add(lm_tally *tally, const lm_passages *passages, const double *losses, lm_error *err) {
    for (int64_t i = 0; i < passages->count; i++) {
        const lm_passage *passage = &passages->items[i];
        if (passage->row < tally->cutter->rows) LM_TRY(add_to_units(tally, passage, losses, err));
        if (passage->row < tally->cutter->legacy_end) add_to_batch(tally, passage, losses);
        losses += passage->scored;
    }
    return LM_OK;
}

/* Of a ratio of sums over D units: sqrt(D / (D - 1) * sum (loss - mean * n)^2) / sum n. */
static double standard_error(const lm_tally *tally) {
    double offset = mean_of(tally->total) - tally->shift, units = (double)tally->units;
    double squares = tally->sum_rr - 2 * offset * tally->sum_rn + offset * offset * tally->sum_nn;
    return sqrt(units / (units - 1) * fmax(squares, 0)) / (double)tally->total.targets;
}

static void set_real(json_t *figures, const char *name, double value) {
    json_object_set_new(figures, name, json_real(fmin(value, DBL_MAX))); /* JSON has no infinity */
}

static void set_count(json_t *figures, const char *name, int64_t value) {
    json_object_set_new(figures, name, json_integer(value));
}

json_t *lm_tally_finish(lm_tally *tally) {
    const lm_cutter *cutter = tally->cutter;
    json_t *figures = json_object();
    end_unit(tally);
    end_batch(tally);
    double loss = mean_of(tally->total), perplexity = fmin(exp(loss), DBL_MAX);
    set_real(figures, "loss", loss);
    set_real(figures, "perplexity", perplexity);
    set_count(figures, "tokens", tally->total.targets);
    set_count(figures, cutter->corpus->documents > 0 ? "documents" : "rows", tally->units);
    if (tally->units > 1) {
        set_real(figures, "loss_stderr", standard_error(tally));
        set_real(figures, "perplexity_stderr", perplexity * standard_error(tally));
    }
    if (cutter->text_bytes > 0) {
        set_real(figures, "bits_per_byte", tally->total.loss / M_LN2 / (double)cutter->text_bytes);
        set_count(figures, "bytes", cutter->text_bytes);
    }
    if (cutter->spec.legacy_rows) {
        double legacy_loss = tally->batch_means / (double)(tally->batches + 1); /* their count starts at 1 */
        set_real(figures, "legacy_loss", legacy_loss);
        set_real(figures, "legacy_perplexity", exp(legacy_loss));
        set_count(figures, "legacy_batches", tally->batches);
    }
    return figures;
}
