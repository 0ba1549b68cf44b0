#include "common/foreign/recognition.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/documents/inputs.h"
#include "common/formats/dataset_handover.h"
#include "common/formats/megatron_index.h"
#include "common/formats/numpy_array.h"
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
    if (lm_ends_with(path, ".bin") && has_index) return LM_MEGATRON;
    if (lm_numpy_is_array(path)) return LM_NUMPY;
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

#define MAGIC(literal)                                                                                                 \
    { (const uint8_t *)(literal), sizeof(literal) - 1 }

/* An array could start with any two bytes, so a format with a shorter magic number is known by its suffix. */
static const struct {
    lm_span magic;
    const char *suffix, *verdict;
} OTHER_FORMATS[] = {
    {MAGIC("\x1f\x8b\x08\x00"), ".gz", "is gzip data; unpack it, or give it to lm-tokenize if it holds text"},
    {MAGIC("\x1f\x8b\x08\x08"), ".gzip", "is gzip data; unpack it, or give it to lm-tokenize if it holds text"},
    {MAGIC("\x28\xb5\x2f\xfd"), NULL, "is zstd data; unpack it, or give it to lm-tokenize if it holds text"},
    {MAGIC("\xfd"
           "7zXZ"),
     ".bz2", "is compressed; unpack it"},
    {MAGIC("\x04\x22\x4d\x18"), ".tar", "is compressed or an archive; unpack it"},
    {MAGIC("PK\x03\x04"), NULL,
     "is a zip archive, as from numpy.savez or torch.save; write its tokens with numpy.save"},
    {MAGIC("\x89HDF"), NULL, "is an HDF5 file; name a dataset's index NAME.h5, or write its tokens with numpy.save"},
    {MAGIC("MMIDIDX"), NULL, "is Megatron's index; name it PREFIX.idx, beside PREFIX.bin"},
    {MAGIC("version https://git-lfs"), NULL, "is a Git LFS pointer, not the data; run git lfs pull"},
    {{0}, ".pkl", "is a pickle; leave it out, or write its tokens with numpy.save"},
    {{0}, ".pt", "is a pickle; leave it out, or write its tokens with numpy.save"},
    {{0}, ".safetensors", "holds tensors; leave it out, or write its tokens with numpy.save"},
};

/* One in twelve low bytes of ids is a control character that text lacks. A short file must also be ASCII. */
static bool is_text(lm_span sample) {
    enum { ASCII_BYTES = 16, ANY_BYTES = 512, ESCAPE = 0x1b };
    for (const uint8_t *at = sample.data; at < sample.data + sample.bytes; at++)
        if (*at < '\t' || (*at > '\r' && *at < ESCAPE) || (*at >= 0x80 && sample.bytes < ANY_BYTES)) return false;
    return sample.bytes >= ASCII_BYTES;
}

static const char *other_format_of(lm_span sample, const char *path) {
    for (int i = 0; i < LM_COUNT_OF(OTHER_FORMATS); i++)
        if ((OTHER_FORMATS[i].magic.data && lm_span_starts_with(sample, OTHER_FORMATS[i].magic)) ||
            (OTHER_FORMATS[i].suffix && lm_ends_with(path, OTHER_FORMATS[i].suffix)))
            return OTHER_FORMATS[i].verdict;
    return is_text(sample) ? "holds text, not tokens; leave it out, or give it to lm-tokenize" : NULL;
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
    lm_numpy_array array = {0};
    LM_TRY(lm_input_open(&in, path, err));
    lm_status status = lm_numpy_is_array(path) ? lm_numpy_read_header(&array, &in, err) : LM_OK;
    int64_t count = status ? 0 : lm_min(in.bytes - array.offset, SAMPLE_BYTES) / 2;
    uint16_t *halves = lm_alloc(count, sizeof *halves);
    if (!status) status = lm_input_read(&in, halves, array.offset, 2 * count, err);
    *guess = judge(halves, count, (in.bytes - array.offset) % 4 == 0);
    guess->other_format = other_format_of((lm_span){(const uint8_t *)halves, 2 * count}, path);
    free(halves);
    lm_input_close(&in);
    return status;
}
