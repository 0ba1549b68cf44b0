#include "evaluate/scoring/loss_stats.h"

#include <float.h>
#include <math.h>

static void add(lm_loss_sum *sum, const double *losses, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        sum->loss += losses[i];
    sum->targets += count;
}

static double mean_of(lm_loss_sum sum) {
    return sum.loss / (double)sum.targets;
}

static void end_unit(lm_loss_stats *stats) {
    lm_loss_sum unit = stats->unit;
    if (unit.targets == 0) return;
    if (stats->units++ == 0) stats->shift = mean_of(unit);
    double n = (double)unit.targets, r = unit.loss - stats->shift * n;
    stats->sum_rr += r * r;
    stats->sum_rn += r * n;
    stats->sum_nn += n * n;
    stats->total.loss += unit.loss;
    stats->total.targets += unit.targets;
    stats->unit = (lm_loss_sum){0};
}

/* A stream's sequence may have targets in several documents. */
static lm_status add_to_units(lm_loss_stats *stats, const lm_eval_request *request, const double *losses,
                              lm_error *err) {
    lm_corpus *corpus = stats->loader->corpus;
    for (int64_t at = request->first_target, end = at + request->scored; at < end; at = stats->unit_end) {
        if (at >= stats->unit_end) {
            int64_t document;
            end_unit(stats);
            stats->unit_end = end;
            if (corpus->documents > 0) {
                LM_TRY(lm_corpus_find_document(corpus, &document, at, err));
                LM_TRY(lm_corpus_document_starts(corpus, &stats->unit_end, document + 1, 1, err));
            }
        }
        add(&stats->unit, losses + (at - request->first_target), lm_min(end, stats->unit_end) - at);
    }
    return LM_OK;
}

/* A batch of empty documents has no mean, and is left out. */
static void end_batch(lm_loss_stats *stats) {
    if (stats->batch.targets == 0) return;
    stats->batch_means += mean_of(stats->batch);
    stats->batches++;
    stats->batch = (lm_loss_sum){0};
}

static void add_to_batch(lm_loss_stats *stats, const lm_eval_request *request, const double *losses) {
    int64_t index = request->sequence / stats->loader->spec.legacy_rows;
    if (index != stats->batch_index) end_batch(stats);
    stats->batch_index = index;
    add(&stats->batch, losses, request->scored);
}

lm_status lm_loss_stats_add(lm_loss_stats *stats, const lm_eval_requests *requests, const double *losses,
                            lm_error *err) {
    for (int64_t i = 0; i < requests->count; i++) {
        const lm_eval_request *request = &requests->items[i];
        if (request->sequence < stats->loader->sequences) LM_TRY(add_to_units(stats, request, losses, err));
        if (request->sequence < stats->loader->legacy_end) add_to_batch(stats, request, losses);
        losses += request->scored;
    }
    return LM_OK;
}

/* The standard error of a ratio of sums over D units is sqrt(D / (D - 1) * sum (loss - mean * n)^2) / sum n. */
static double standard_error(const lm_loss_stats *stats) {
    double offset = mean_of(stats->total) - stats->shift, units = (double)stats->units;
    double squares = stats->sum_rr - 2 * offset * stats->sum_rn + offset * offset * stats->sum_nn;
    return sqrt(units / (units - 1) * fmax(squares, 0)) / (double)stats->total.targets;
}

static void set_real(json_t *figures, const char *name, double value) {
    json_object_set_new(figures, name, json_real(fmin(value, DBL_MAX))); /* JSON has no infinity. */
}

static void set_count(json_t *figures, const char *name, int64_t value) {
    json_object_set_new(figures, name, json_integer(value));
}

json_t *lm_loss_stats_finish(lm_loss_stats *stats) {
    const lm_eval_loader *loader = stats->loader;
    json_t *figures = json_object();
    end_unit(stats);
    end_batch(stats);
    double loss = mean_of(stats->total), perplexity = fmin(exp(loss), DBL_MAX);
    set_real(figures, "loss", loss);
    set_real(figures, "perplexity", perplexity);
    set_count(figures, "tokens", stats->total.targets);
    set_count(figures, loader->corpus->documents > 0 ? "documents" : "rows", stats->units);
    if (stats->units > 1) {
        set_real(figures, "loss_stderr", standard_error(stats));
        set_real(figures, "perplexity_stderr", perplexity * standard_error(stats));
    }
    if (loader->text_bytes > 0) {
        set_real(figures, "bits_per_byte", stats->total.loss / M_LN2 / (double)loader->text_bytes);
        set_count(figures, "bytes", loader->text_bytes);
    }
    if (loader->spec.legacy_rows) {
        /* The papers' count starts at 1. */
        double legacy_loss = stats->batch_means / (double)(stats->batches + 1);
        set_real(figures, "legacy_loss", legacy_loss);
        set_real(figures, "legacy_perplexity", exp(legacy_loss));
        set_count(figures, "legacy_batches", stats->batches);
    }
    return figures;
}
