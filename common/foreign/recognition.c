#include "common/foreign/recognition.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/documents/inputs.h"
#include "common/formats/dataset_handover.h"
#include "common/formats/megatron_index.h"
#include "kernels/counts.h"

enum { SAMPLE_BYTES = 1 << 20, FEWEST_TO_JUDGE = 32 };
/* No vocabulary has 2^20 ids, so the upper half of a uint32 stays below this. */
enum { UPPER_HALF_LIMIT = 16 };

/* A file of ours whose header is damaged is still known by the index beside it. */
static bool is_ours(const char *path) {
    lm_path dataset;
    return lm_data_kind_of(path) != LM_BARE_FILES || lm_has_token_header(path) ||
           (lm_dataset_shard_number(&dataset, path) >= 0 && lm_h5_has_format(dataset.text, lm_dataset_format));
}

/* A file that is named as a table is listed even if it is damaged: to pass it over would lose its rows in silence. */
static bool is_meant_as_table(const char *path) {
    return lm_ends_with(path, ".parquet") || lm_ends_with(path, ".arrow") || lm_table_format_of_file(path);
}

lm_foreign_format lm_foreign_format_of(const char *path) {
    bool has_index = lm_input_may_exist(lm_megatron_paths_of(path).index.text);
    if (!lm_path_exists(path)) return has_index ? LM_MEGATRON : LM_NOT_FOREIGN;
    if (lm_is_folder(path)) return LM_NOT_FOREIGN;
    if (lm_ends_with(path, ".idx")) return LM_MEGATRON;
    if (is_ours(path)) return LM_NOT_FOREIGN;
    if (lm_ends_with(path, ".bin")) return has_index ? LM_MEGATRON : LM_HEADERLESS;
    return is_meant_as_table(path) ? LM_TABLE : LM_HEADERLESS;
}

lm_status lm_list_tables(lm_path_list *paths, const char *folder, lm_error *err) {
    lm_path training = lm_path_join(folder, "train");
    if (lm_is_saved_dataset(folder))
        return lm_saved_dataset_files(paths, lm_is_saved_dataset(training.text) ? training.text : folder, err);
    lm_inputs inputs;
    lm_status status = lm_inputs_list(&inputs, &folder, 1, err);
    for (int64_t i = 0; i < inputs.count; i++)
        if (is_meant_as_table(inputs.items[i].path)) lm_path_list_add(paths, inputs.items[i].path);
    lm_inputs_free(&inputs);
    return status;
}

static lm_array_guess judge(const uint16_t *halves, int64_t count, bool may_be_wide) {
    int64_t highest[2] = {0}; /* These are of the lower and the upper halves, if the tokens are uint32. */
    for (int64_t i = 0; i < count; i++)
        highest[i % 2] = lm_max(highest[i % 2], halves[i]);
    /* A tiny vocabulary in uint16 also has small odd entries, but then the even ones are no larger. */
    bool is_wide = may_be_wide && highest[1] < UPPER_HALF_LIMIT && highest[0] > UPPER_HALF_LIMIT * highest[1];
    lm_array_guess guess = {is_wide ? 4 : 2, count >= FEWEST_TO_JUDGE && (is_wide || highest[1] >= UPPER_HALF_LIMIT)};
    int64_t tokens = is_wide ? count / 2 : count;
    guess.has_gpt2_marker = lm_highest_token(halves, guess.token_bytes, tokens) == LM_GPT2_END_TOKEN;
    guess.starts_with_it = guess.has_gpt2_marker && halves[0] == LM_GPT2_END_TOKEN;
    return guess;
}

lm_status lm_guess_array(lm_array_guess *guess, const char *path, lm_error *err) {
    lm_input in;
    LM_TRY(lm_input_open(&in, path, err));
    int64_t count = lm_min(in.bytes, SAMPLE_BYTES) / 2;
    uint16_t *halves = lm_alloc(count, sizeof *halves);
    lm_status status = lm_input_read(&in, halves, 0, 2 * count, err);
    *guess = judge(halves, count, in.bytes % 4 == 0);
    free(halves);
    lm_input_close(&in);
    return status;
}
