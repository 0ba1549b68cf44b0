#include "common/formats/source_files.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

static const char ARRAY[] = "source_files";
enum { MAX_WORDS = 1 << 27 };

/* These index the words of a record, and of each side that follows them. */
enum { HASH, REPEATS, SPLITS, HEAD_WORDS };
enum { ORDER, FIRST, END, SIDE_WORDS };

static int64_t record_words(const int64_t *record) {
    return HEAD_WORDS + record[SPLITS] * SIDE_WORDS;
}

static void append(lm_source_files *files, const int64_t *words, int64_t count) {
    files->words = lm_grow(files->words, &files->capacity, files->count + count, sizeof *words);
    memcpy(files->words + files->count, words, (size_t)count * sizeof *words);
    files->count += count;
}

void lm_source_files_add(lm_source_files *files, uint64_t hash) {
    append(files, (int64_t[HEAD_WORDS]){[HASH] = (int64_t)hash}, HEAD_WORDS);
}

void lm_source_files_inherit(lm_source_files *files, const lm_source_files *parent, const lm_split_side *side,
                             bool repeats) {
    for (int64_t at = 0; at < parent->count; at += record_words(parent->words + at)) {
        const int64_t *record = parent->words + at;
        bool is_split = side && !record[REPEATS];
        append(files, (int64_t[]){record[HASH], record[REPEATS] || repeats, record[SPLITS] + is_split}, HEAD_WORDS);
        append(files, record + HEAD_WORDS, record[SPLITS] * SIDE_WORDS);
        if (is_split) append(files, (int64_t[]){(int64_t)side->order, side->first, side->end}, SIDE_WORDS);
    }
}

static bool are_separated(const int64_t *a, const int64_t *b) {
    for (const int64_t *x = a + HEAD_WORDS; x < a + record_words(a); x += SIDE_WORDS)
        for (const int64_t *y = b + HEAD_WORDS; y < b + record_words(b); y += SIDE_WORDS)
            if (x[ORDER] == y[ORDER] && (x[END] <= y[FIRST] || y[END] <= x[FIRST])) return true;
    return false;
}

static int compare_hashes(const void *left, const void *right) {
    int64_t a = (*(const int64_t *const *)left)[HASH], b = (*(const int64_t *const *)right)[HASH];
    return (a > b) - (a < b);
}

/* The list ends with NULL, and the caller frees it. */
static const int64_t **sorted_records(const lm_source_files *files) {
    const int64_t **records = (const int64_t **)lm_alloc(files->count / HEAD_WORDS + 1, sizeof *records);
    size_t count = 0;
    for (int64_t at = 0; at < files->count; at += record_words(files->words + at))
        records[count++] = files->words + at;
    qsort((void *)records, count, sizeof *records, compare_hashes);
    return records;
}

bool lm_source_files_overlap(const lm_source_files *a, const lm_source_files *b) {
    const int64_t **of_a = sorted_records(a), **of_b = sorted_records(b), **candidates = of_b;
    bool overlap = false;
    for (const int64_t **x = of_a; *x && !overlap; x++) {
        while (*candidates && (*candidates)[HASH] < (*x)[HASH])
            candidates++;
        for (const int64_t **y = candidates; *y && (*y)[HASH] == (*x)[HASH] && !overlap; y++)
            overlap = !are_separated(*x, *y);
    }
    free((void *)of_a);
    free((void *)of_b);
    return overlap;
}

lm_status lm_source_files_put(const lm_source_files *files, lm_h5 *index, lm_error *err) {
    if (files->count == 0) return LM_OK;
    if (files->count > MAX_WORDS)
        return lm_refuse(err, "%s: the list of the files that it is made from passes 1 GiB; join them into fewer",
                         index->path);
    return lm_h5_put_checked(index, ARRAY, (lm_h5_shape){LM_I64, 1, {files->count}}, files->words, err);
}

static bool has_whole_records(const int64_t *words, int64_t count) {
    for (int64_t at = 0; at < count; at += record_words(words + at)) {
        int64_t left = count - at - HEAD_WORDS;
        if (left < 0 || words[at + SPLITS] < 0 || words[at + SPLITS] > left / SIDE_WORDS) return false;
    }
    return true;
}

lm_status lm_source_files_get(lm_source_files *files, lm_h5 *index, lm_error *err) {
    *files = (lm_source_files){0};
    if (!lm_h5_has_array(index, ARRAY)) return LM_OK;
    lm_h5_shape shape;
    LM_TRY(lm_h5_get_shape(index, ARRAY, &shape, err));
    int64_t count = shape.dims[0];
    if (count <= MAX_WORDS) {
        *files = (lm_source_files){.words = lm_alloc(count, sizeof *files->words), .capacity = count};
        LM_TRY(lm_h5_get_checked(index, ARRAY, (lm_h5_shape){LM_I64, 1, {count}}, files->words, err));
    }
    if (count > MAX_WORDS || !has_whole_records(files->words, count))
        return lm_refuse(err, "%s: '%s' is damaged; copy or make the file again", index->path, ARRAY);
    files->count = count;
    return LM_OK;
}

void lm_source_files_free(lm_source_files *files) {
    free(files->words);
    *files = (lm_source_files){0};
}
