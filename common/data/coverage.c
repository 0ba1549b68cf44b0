#include "common/data/coverage.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "kernels/counts.h"

enum { SAMPLES = 64, SAMPLE_DOCUMENTS = 1024 };
static const double MIN_UNNAMED_FRACTION = 0.1;

/* The documents are divided into SAMPLES equal ranges, and the first ones of a range stand for all of it. A document
 * adds at most max_length to the sum and the corpus's total is known, so a huge one that is missed hardly matters. */
static lm_status measure_padding(lm_coverage *coverage, lm_corpus *corpus, int64_t max_length, lm_error *err) {
    int64_t range = lm_max(SAMPLE_DOCUMENTS, lm_ceil_div(corpus->documents, SAMPLES));
    double used = 0;
    for (int64_t first = 0; first < corpus->documents; first += range) {
        int64_t starts[SAMPLE_DOCUMENTS + 1], documents = lm_min(range, corpus->documents - first);
        int64_t sampled = lm_min(documents, SAMPLE_DOCUMENTS), kept = 0;
        LM_TRY(lm_corpus_document_starts(corpus, starts, first, sampled + 1, err));
        for (int64_t i = 0; i < sampled; i++)
            kept += lm_min(starts[i + 1] - starts[i], max_length);
        used += (double)kept * ((double)documents / (double)sampled);
    }
    *coverage = (lm_coverage){fmin(1, used / (double)corpus->tokens), range > SAMPLE_DOCUMENTS};
    return LM_OK;
}

lm_status lm_coverage_measure(lm_coverage *coverage, lm_corpus *corpus, lm_layout layout, int64_t max_length,
                              lm_error *err) {
    *coverage = (lm_coverage){1};
    if (corpus->tokens == 0) return LM_OK;
    if (layout == LM_LAYOUT_PAD) return measure_padding(coverage, corpus, max_length, err);
    /* Only the tokens after the last whole sequence are left out. */
    int64_t sequences = (corpus->tokens - 1) / max_length;
    coverage->fraction = (double)(sequences * max_length + (sequences > 0)) / (double)corpus->tokens;
    return LM_OK;
}

bool lm_loses_most_tokens(lm_layout layout, lm_coverage coverage) {
    return layout == LM_LAYOUT_PAD && coverage.fraction < MIN_UNNAMED_FRACTION;
}

/* It has at least two digits, and is rounded down so that neither 10% nor 100% is claimed falsely. */
static lm_path percentage(lm_coverage coverage) {
    double percent = 100 * coverage.fraction;
    int decimals = percent > 0 && percent < 1 ? 1 - (int)floor(log10(percent)) : 1;
    double scale = pow(10, decimals);
    return lm_path_of("%s%.*f%%", coverage.is_estimate ? "about " : "", decimals,
                      floor(percent * scale + 1e-9) / scale);
}

lm_status lm_refuse_padding(const lm_corpus *corpus, lm_coverage coverage, int64_t max_length, const char *other_choice,
                            lm_error *err) {
    return lm_refuse(err,
                     "%s: the default pad layout cuts each document to %" PRId64
                     " tokens, and would use only %s of its %s tokens; give %s--layout pack or --layout stream to use "
                     "whole documents, or --layout pad to use only their starts",
                     corpus->path, max_length, percentage(coverage).text, lm_count_text((double)corpus->tokens).text,
                     other_choice);
}

void lm_coverage_log(const lm_corpus *corpus, lm_coverage coverage, const char *subject, lm_token_limit limit) {
    lm_path end = {0};
    if (limit.option)
        end = lm_path_of(", but %s stops at %s targets, which are %s", limit.option,
                         lm_count_text((double)limit.targets).text,
                         percentage((lm_coverage){(double)limit.targets / (double)corpus->tokens}).text);
    lm_log("%s: %s uses %s of its %s tokens%s", corpus->path, subject, percentage(coverage).text,
           lm_count_text((double)corpus->tokens).text, end.text);
}
