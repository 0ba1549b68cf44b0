#include "shard/mix.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/data/permutation.h"
#include "kernels/random.h"
#include "kernels/tensor.h"

enum { BIN_BITS = 16, BINS = 1 << BIN_BITS };

static uint64_t order_key(const lm_mix *mix) {
    return lm_random_bits((uint64_t)mix->options->seed, LM_RANDOM_SHARD_ORDER);
}

/* The counters run down from the top, clear of those that a permutation draws from the same key. */
static uint64_t shuffle_key(const lm_mix *mix, int source) {
    return lm_random_bits(order_key(mix), ~(uint64_t)source);
}

static int64_t shuffled_index(const lm_mix *mix, int source, int64_t number) {
    return lm_permute(number, mix->inputs->sources[source].documents, shuffle_key(mix, source));
}

int64_t lm_mix_position(const lm_mix *mix, int source, int64_t pass, int64_t number) {
    const lm_contribution *contribution = &mix->contributions[source];
    int64_t index = contribution->is_shuffled ? shuffled_index(mix, source, number) : number;
    int64_t held_out = contribution->taken[LM_VALIDATION].documents,
            others = mix->inputs->sources[source].documents - held_out;
    lm_split split = index < held_out ? LM_VALIDATION : LM_TRAINING;
    int64_t item = split == LM_VALIDATION ? pass * held_out + index : pass * others + index - held_out;
    if (item >= contribution->taken[split].documents) return -1;
    int64_t position =
        lm_unpermute(contribution->first_item[split] + item, mix->total[split].documents, order_key(mix));
    return split == LM_VALIDATION ? mix->total[LM_TRAINING].documents + position : position;
}

/* A histogram sums the tokens of the shuffled indices from `first` on, 2^shift indices to a bin. */
typedef struct {
    const lm_mix *mix;
    int source, shift;
    int64_t first, number;
    int64_t *bins;
    lm_meter meter;
} histogram;

static lm_status add_to_bin(void *context, int64_t tokens, int64_t text_bytes, lm_error *err) {
    (void)text_bytes;
    histogram *sums = context;
    uint64_t bin = (uint64_t)(shuffled_index(sums->mix, sums->source, sums->number++) - sums->first) >> sums->shift;
    if (bin < BINS) sums->bins[bin] += tokens;
    return lm_meter_add(&sums->meter, tokens, err);
}

static lm_status fill_bins(histogram *sums, lm_error *err) {
    const lm_shard_inputs *inputs = sums->mix->inputs;
    const lm_shard_source *source = &inputs->sources[sums->source];
    memset(sums->bins, 0, BINS * sizeof *sums->bins);
    sums->number = 0;
    sums->meter = lm_meter_start("choosing documents", source->tokens);
    for (int64_t i = source->first_part; i < source->end_part; i++)
        LM_TRY(lm_visit_lengths(&inputs->parts[i].listing, &inputs->found_offsets, add_to_bin, sums, err));
    return LM_OK;
}

/* This finds the fewest leading documents of the shuffle that have `tokens`, up to all that the source has, or without
 * `exact` estimates them. Each pass over the lengths finds 16 more bits of the last index, so two serve up to 2^32
 * documents. */
static lm_status leading_documents(lm_amount *leading, const lm_mix *mix, int number, int64_t tokens, bool exact,
                                   lm_error *err) {
    const lm_shard_source *source = &mix->inputs->sources[number];
    *leading = (lm_amount){(int64_t)((double)source->documents * (double)tokens / (double)source->tokens), tokens};
    if (!exact || tokens == 0) return LM_OK;
    histogram sums = {mix, number, .bins = lm_alloc(BINS, sizeof *sums.bins)};
    while ((source->documents - 1) >> sums.shift >= BINS)
        sums.shift += BIN_BITS;
    lm_status status = LM_OK;
    for (int64_t before = 0; sums.shift >= 0 && !status; sums.shift -= BIN_BITS) {
        status = fill_bins(&sums, err);
        int64_t bin = 0;
        for (; bin < BINS - 1 && before + sums.bins[bin] < tokens; bin++)
            before += sums.bins[bin];
        sums.first += bin << sums.shift;
        *leading = (lm_amount){sums.first + 1, before + sums.bins[bin]};
    }
    free(sums.bins);
    return status;
}

static lm_status hold_out(lm_mix *mix, int number, bool exact, lm_error *err) {
    const lm_mix_options *options = mix->options;
    const lm_shard_source *source = &mix->inputs->sources[number];
    lm_contribution *contribution = &mix->contributions[number];
    int64_t tokens = 0;
    if (options->val_tokens != LM_UNSET)
        tokens = lm_max(1, llround((double)options->val_tokens * contribution->weight));
    if (!isnan(options->val_share)) tokens = lm_max(1, llround((double)source->tokens * options->val_share));
    LM_TRY(leading_documents(&contribution->taken[LM_VALIDATION], mix, number, lm_min(tokens, source->tokens), exact,
                             err));
    if (contribution->taken[LM_VALIDATION].tokens < source->tokens) return LM_OK;
    return lm_refuse(err,
                     "%s: validation's %" PRId64 " tokens, in whole documents, leave none of its %" PRId64
                     " for training; lower --val_share or --val_tokens",
                     source->name, tokens, source->tokens);
}

static int64_t tokens_left(const lm_mix *mix, int number) {
    return mix->inputs->sources[number].tokens - mix->contributions[number].taken[LM_VALIDATION].tokens;
}

/* This returns the size of the largest mix for which this source suffices. */
static double reach_of(const lm_mix *mix, int number) {
    return (double)tokens_left(mix, number) * mix->options->max_epochs / mix->contributions[number].weight;
}

static lm_status choose_size(double *tokens, const lm_mix *mix, lm_error *err) {
    int scarcest = 0;
    for (int i = 1; i < mix->inputs->source_count; i++)
        if (reach_of(mix, i) < reach_of(mix, scarcest)) scarcest = i;
    double reach = reach_of(mix, scarcest);
    *tokens = mix->options->tokens == LM_UNSET ? reach : (double)mix->options->tokens;
    if (*tokens <= reach + 0.5) return LM_OK;
    double needed = *tokens * mix->contributions[scarcest].weight;
    double epochs = ceil(needed / (double)tokens_left(mix, scarcest));
    char repeat[64] = "";
    if (epochs <= LM_MAX_EPOCHS) snprintf(repeat, sizeof repeat, ", or repeat it with --max_epochs %.0f", epochs);
    return lm_refuse(err, "%s: has %" PRId64 " tokens for training, but is to give %.0f; lower --tokens to %.0f%s",
                     mix->inputs->sources[scarcest].name, tokens_left(mix, scarcest), needed, floor(reach), repeat);
}

static lm_status take(lm_mix *mix, int number, double size, bool exact, lm_error *err) {
    lm_contribution *contribution = &mix->contributions[number];
    lm_amount held_out = contribution->taken[LM_VALIDATION], reached = held_out;
    lm_amount left = {mix->inputs->sources[number].documents - held_out.documents, tokens_left(mix, number)};
    int64_t quota = lm_max(1, llround(fmin(size, reach_of(mix, number)) * contribution->weight));
    int64_t epochs = quota / left.tokens, remainder = quota % left.tokens;
    if (remainder > 0) LM_TRY(leading_documents(&reached, mix, number, held_out.tokens + remainder, exact, err));
    contribution->taken[LM_TRAINING] = (lm_amount){epochs * left.documents + reached.documents - held_out.documents,
                                                   epochs * left.tokens + reached.tokens - held_out.tokens};
    contribution->passes = epochs + (remainder > 0);
    contribution->is_shuffled = reached.tokens > 0;
    return LM_OK;
}

static lm_status divide(lm_mix *mix, bool exact, lm_error *err) {
    double size;
    for (int i = 0; i < mix->inputs->source_count; i++)
        LM_TRY(hold_out(mix, i, exact, err));
    LM_TRY(choose_size(&size, mix, err));
    memset(mix->total, 0, sizeof mix->total);
    for (int i = 0; i < mix->inputs->source_count; i++) {
        lm_contribution *contribution = &mix->contributions[i];
        LM_TRY(take(mix, i, size, exact, err));
        for (int split = 0; split < LM_SPLITS; split++) {
            contribution->first_item[split] = mix->total[split].documents;
            mix->total[split].documents += contribution->taken[split].documents;
            mix->total[split].tokens += contribution->taken[split].tokens;
        }
    }
    return LM_OK;
}

static lm_status read_weights(lm_mix *mix, const char *text, lm_error *err) {
    int count = 0, sources = mix->inputs->source_count;
    double sum = 0;
    for (const char *at = text;; at++) {
        char *end;
        double weight = strtod(at, &end);
        at = end + strspn(end, " ");
        if (!(weight >= 1e-15 && weight <= 1e15) || (*at && *at != ','))
            return lm_refuse(err, "--weights: '%s' is no list of positive numbers; write it like 0.7,0.2,0.1", text);
        if (count < sources) mix->contributions[count].weight = weight;
        sum += weight;
        count++;
        if (!*at) break;
    }
    if (count != sources)
        return lm_refuse(err,
                         "--weights: %d given, for %d input%s; name each source once: a file, a folder, or a pattern "
                         "in quotes",
                         count, sources, sources == 1 ? "" : "s");
    for (int i = 0; i < sources; i++)
        mix->contributions[i].weight /= sum;
    return LM_OK;
}

lm_status lm_mix_estimate(lm_mix *mix, const lm_mix_options *options, const lm_shard_inputs *inputs, lm_error *err) {
    *mix = (lm_mix){options, inputs, lm_alloc(inputs->source_count, sizeof *mix->contributions)};
    LM_TRY(read_weights(mix, options->weights ? options->weights : "1", err));
    for (const lm_shard_source *source = inputs->sources; source < inputs->sources + inputs->source_count; source++)
        if (source->tokens == 0) return lm_refuse(err, "%s: no documents; tokenize some text first", source->name);
    return divide(mix, false, err);
}

lm_status lm_mix_settle(lm_mix *mix, lm_error *err) {
    return divide(mix, true, err);
}

/* Two commands shuffle a source's documents alike if the key is the same, and so are the documents and their numbers.
 */
static uint64_t identify_shuffle(const lm_mix *mix, int number) {
    const lm_shard_source *source = &mix->inputs->sources[number];
    uint64_t hash = shuffle_key(mix, number);
    for (const lm_part *part = mix->inputs->parts + source->first_part; part < mix->inputs->parts + source->end_part;
         part++) {
        const lm_listing *listing = &part->listing;
        hash = lm_random_bits(hash, listing->table.offsets[LM_TOKEN_OFFSETS].checksum);
        hash = lm_random_bits(hash, 2 * (uint64_t)part->marker.id + part->marker.starts);
        for (int64_t i = 0; i < listing->files.count; i++)
            hash = lm_random_bits(hash, listing->files.items[i].file.fingerprint);
    }
    return hash;
}

lm_source_files lm_mix_source_files(const lm_mix *mix, lm_split split) {
    lm_source_files source_files = {0};
    for (int number = 0; number < mix->inputs->source_count; number++) {
        const lm_shard_source *source = &mix->inputs->sources[number];
        const lm_contribution *contribution = &mix->contributions[number];
        int64_t held_out = contribution->taken[LM_VALIDATION].documents;
        bool is_training = split == LM_TRAINING;
        lm_split_side side = {identify_shuffle(mix, number), is_training ? held_out : 0,
                              is_training ? source->documents : held_out};
        for (int64_t i = source->first_part; i < source->end_part; i++)
            lm_source_files_inherit(&source_files, &mix->inputs->parts[i].listing.source_files,
                                    held_out > 0 ? &side : NULL, is_training && contribution->passes > 1);
    }
    return source_files;
}

void lm_mix_free(lm_mix *mix) {
    free(mix->contributions);
    *mix = (lm_mix){0};
}
