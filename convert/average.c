#include "convert/average.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"

static lm_status open_input(lm_model_source *source, const char *path, lm_error *err) {
    lm_path folder;
    LM_TRY(lm_model_source_find(&folder, path, LM_CHECKPOINT_WEIGHTS, lm_lone_reader, err));
    LM_TRY(lm_model_source_open(source, folder.text, err));
    LM_TRY(lm_model_source_check_mergeable(
        source, "no class of transformers can run them, so score and sample the model with lm-eval", err));
    return lm_model_config_check_stock(&source->config, folder.text, err);
}

/* Only the first input keeps a tokenizer, so that the memory does not grow with the inputs. If it has none of its own,
 * it takes the next one, whose folder *tokenizer_folder then names. */
static lm_status join_first(lm_model_source *first, lm_model_source *other, const char **tokenizer_folder,
                            lm_error *err) {
    const char *key = lm_model_config_difference(&first->config, &other->config);
    if (key)
        return lm_refuse(err, "%s: %s differs from the model in %s; average checkpoints of one model",
                         other->folder.text, key, first->folder.text);
    if (lm_tokenizers_differ(&first->tokenizer, &other->tokenizer))
        return lm_refuse(err, "%s: its tokenizer is not that of %s; average checkpoints with one tokenizer",
                         other->folder.text, *tokenizer_folder);
    first->config.max_position_embeddings =
        lm_max(first->config.max_position_embeddings, other->config.max_position_embeddings);
    if (!first->tokenizer.json && other->tokenizer.json) {
        first->tokenizer = other->tokenizer;
        *tokenizer_folder = other->folder.text;
        lm_model_config_use_tokenizer(&first->config, &first->tokenizer);
    } else {
        lm_tokenizer_files_free(&other->tokenizer);
    }
    other->tokenizer = (lm_tokenizer_files){0};
    return LM_OK;
}

static void warn_of_repeats(const lm_average *inputs) {
    for (int i = 1; i < inputs->count; i++) {
        const char *folder = inputs->list[i].folder.text;
        int earlier = 0;
        while (earlier < i && !lm_same_file(inputs->list[earlier].folder.text, folder))
            earlier++;
        if (earlier < i) lm_log("warning: %s is named again, and counts each time", folder);
    }
}

lm_status lm_average_open(lm_average *inputs, const char *const *paths, int count, lm_error *err) {
    *inputs = (lm_average){lm_alloc(count, sizeof *inputs->list), count};
    const char *tokenizer_folder = inputs->list->folder.text;
    for (int i = 0; i < count; i++) {
        LM_TRY(open_input(&inputs->list[i], paths[i], err));
        if (i > 0) LM_TRY(join_first(inputs->list, &inputs->list[i], &tokenizer_folder, err));
    }
    warn_of_repeats(inputs);
    return LM_OK;
}

/* An open HDF5 file has caches, so none stays open while the next input is read. */
static lm_status add_input(double *sums, float *values, lm_model_source *source, const lm_parameter *p, lm_error *err) {
    LM_TRY(lm_model_source_read_merged(source, values, p, err));
    lm_h5_close(&source->unit_file);
    for (int64_t i = 0; i < p->region.rows * p->region.cols; i++) {
        if (!isfinite(values[i]))
            return lm_refuse(err, "%s: %s: element %" PRId64 " is %g; leave this checkpoint out", source->folder.text,
                             p->name, i, values[i]);
        sums[i] += values[i];
    }
    return LM_OK;
}

/* This takes the neighbour whose last bit is 1, unless x is exact. Such a float is never halfway between two 16-bit
 * numbers, so it rounds to the one that x would. */
static float round_to_odd(double x) {
    float nearest = (float)x;
    uint32_t bits;
    memcpy(&bits, &nearest, sizeof bits);
    return nearest == x || bits % 2 == 1 ? nearest : nextafterf(nearest, x > nearest ? INFINITY : -INFINITY);
}

lm_status lm_average_read(lm_average *inputs, float *values, const lm_parameter *p, lm_dtype dtype, lm_error *err) {
    if (inputs->count == 1) return lm_model_source_read_merged(inputs->list, values, p, err);
    int64_t elements = p->region.rows * p->region.cols;
    double *sums = lm_alloc(elements, sizeof *sums);
    lm_status status = LM_OK;
    for (int i = 0; i < inputs->count && !status; i++)
        status = add_input(sums, values, &inputs->list[i], p, err);
    for (int64_t i = 0; i < elements && !status; i++) {
        double mean = sums[i] / inputs->count;
        values[i] = dtype == LM_F32 ? (float)mean : round_to_odd(mean);
    }
    free(sums);
    return status;
}

void lm_average_close(lm_average *inputs) {
    for (int i = 0; i < inputs->count; i++)
        lm_model_source_close(&inputs->list[i]);
    free(inputs->list);
    *inputs = (lm_average){0};
}
