#include "common/formats/megatron_index.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

#define REMAKE "; copy or make the file again"

enum { VERSION_AT = 9, TYPE_AT = 17, SEQUENCES_AT = 18, BOUNDARIES_AT = 26, HEADER_BYTES = 34 };
enum { LENGTH_BYTES = 4, OFFSET_BYTES = 8, BOUNDARY_BYTES = 8, MODE_BYTES = 1 };
static const char MAGIC[VERSION_AT] = "MMIDIDX";
static const int64_t MAX_OFFSET = INT64_C(1) << 60;

/* Codes 6 and 7 are floating-point types. NeMo added 9 and 10. */
static const lm_integer_type TYPES[] = {
    [1] = {1, false}, [2] = {1, true},  [3] = {2, true},  [4] = {4, true},
    [5] = {8, true},  [8] = {2, false}, [9] = {4, false}, [10] = {8, false},
};

lm_megatron_paths lm_megatron_paths_of(const char *path) {
    bool has_suffix = lm_ends_with(path, ".bin") || lm_ends_with(path, ".idx");
    int prefix = (int)(strlen(path) - (has_suffix ? strlen(".bin") : 0));
    return (lm_megatron_paths){lm_path_of("%.*s.bin", prefix, path), lm_path_of("%.*s.idx", prefix, path)};
}

bool lm_megatron_is_index(const char *path) {
    return lm_file_starts_with(path, MAGIC, sizeof MAGIC);
}

static int64_t load_int64(const uint8_t *bytes) {
    int64_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static int64_t offsets_position(const lm_megatron_index *index) {
    return HEADER_BYTES + index->sequences * LENGTH_BYTES;
}

static int64_t boundaries_position(const lm_megatron_index *index) {
    return offsets_position(index) + index->sequences * OFFSET_BYTES;
}

static lm_status read_header(lm_megatron_index *index, lm_error *err) {
    const lm_input *in = &index->in;
    uint8_t header[HEADER_BYTES] = {0};
    LM_TRY(lm_input_read(in, header, 0, lm_min(in->bytes, HEADER_BYTES), err));
    if (memcmp(header, MAGIC, (size_t)lm_min(in->bytes, sizeof MAGIC)) != 0)
        return lm_refuse(err,
                         "%s: byte 0: no MMIDIDX, with which Megatron's index starts; make it with --dataset-impl mmap",
                         in->path);
    if (in->bytes < HEADER_BYTES)
        return lm_refuse(err, "%s: truncated: %" PRId64 " bytes, but the header takes %d" REMAKE, in->path, in->bytes,
                         HEADER_BYTES);
    if (load_int64(header + VERSION_AT) != 1)
        return lm_refuse(err, "%s: header: version %" PRId64 ", but Megatron's index has version 1" REMAKE, in->path,
                         load_int64(header + VERSION_AT));
    int code = header[TYPE_AT];
    if (code >= LM_COUNT_OF(TYPES) || TYPES[code].bytes == 0)
        return lm_refuse(err,
                         "%s: header: type %d is no integer type, so these are no token ids; name a tokenized dataset",
                         in->path, code);
    index->type = TYPES[code];
    index->sequences = load_int64(header + SEQUENCES_AT);
    index->boundaries = load_int64(header + BOUNDARIES_AT);
    return LM_OK;
}

static lm_status check_size(const lm_megatron_index *index, lm_error *err) {
    int64_t bytes = index->in.bytes, sequences = index->sequences, boundaries = index->boundaries;
    bool may_fit = sequences >= 0 && sequences <= bytes / (LENGTH_BYTES + OFFSET_BYTES) && boundaries >= 0 &&
                   boundaries <= bytes / BOUNDARY_BYTES;
    int64_t spare = may_fit ? bytes - boundaries_position(index) - boundaries * BOUNDARY_BYTES : -1;
    if (spare == 0 || (spare > 0 && spare == sequences * MODE_BYTES)) return LM_OK;
    return lm_refuse(err,
                     "%s: %s: its %" PRId64 " bytes do not fit the header's %" PRIu64 " sequences and %" PRIu64
                     " document boundaries" REMAKE,
                     index->in.path, spare < 0 ? "truncated" : "trailing bytes", bytes, (uint64_t)sequences,
                     (uint64_t)boundaries);
}

/* The sequences lie one after another, as lm_megatron_index_next checks, so the last one tells the total. */
static lm_status count_tokens(lm_megatron_index *index, lm_error *err) {
    if (index->sequences == 0) return LM_OK;
    int32_t length;
    int64_t offset;
    LM_TRY(lm_input_read(&index->in, &length, offsets_position(index) - LENGTH_BYTES, LENGTH_BYTES, err));
    LM_TRY(lm_input_read(&index->in, &offset, boundaries_position(index) - OFFSET_BYTES, OFFSET_BYTES, err));
    if (length < 0 || offset < 0 || offset > MAX_OFFSET)
        return lm_refuse(err, "%s: the last sequence has %" PRId32 " tokens at byte %" PRId64 REMAKE, index->in.path,
                         length, offset);
    index->tokens = offset / index->type.bytes + length;
    return LM_OK;
}

lm_status lm_megatron_index_open(lm_megatron_index *index, const char *path, lm_error *err) {
    *index = (lm_megatron_index){0};
    LM_TRY(lm_input_open(&index->in, path, err));
    LM_TRY(read_header(index, err));
    LM_TRY(check_size(index, err));
    return count_tokens(index, err);
}

static lm_status take_sequence(lm_megatron_index *index, lm_error *err) {
    int64_t sequence = index->next_sequence++, at = sequence % LM_MEGATRON_WINDOW;
    if (at == 0) {
        int64_t count = lm_min(index->sequences - sequence, LM_MEGATRON_WINDOW);
        LM_TRY(lm_input_read(&index->in, index->lengths, HEADER_BYTES + sequence * LENGTH_BYTES, count * LENGTH_BYTES,
                             err));
        LM_TRY(lm_input_read(&index->in, index->offsets, offsets_position(index) + sequence * OFFSET_BYTES,
                             count * OFFSET_BYTES, err));
    }
    int64_t length = index->lengths[at], offset = index->tokens_before * index->type.bytes;
    if (index->offsets[at] != offset)
        return lm_refuse(err,
                         "%s: sequence %" PRId64 " (counting from 0) starts at byte %" PRId64
                         ", but those before it end at %" PRId64 REMAKE,
                         index->in.path, sequence, index->offsets[at], offset);
    if (length < 0 || length > index->tokens - index->tokens_before)
        return lm_refuse(
            err, "%s: sequence %" PRId64 " (counting from 0) has %" PRId64 " tokens, outside 0 to %" PRId64 REMAKE,
            index->in.path, sequence, length, index->tokens - index->tokens_before);
    index->tokens_before += length;
    return LM_OK;
}

static lm_status take_boundary(int64_t *end, lm_megatron_index *index, lm_error *err) {
    int64_t boundary = index->next_boundary++, at = boundary % LM_MEGATRON_WINDOW;
    if (at == 0)
        LM_TRY(lm_input_read(&index->in, index->ends, boundaries_position(index) + boundary * BOUNDARY_BYTES,
                             lm_min(index->boundaries - boundary, LM_MEGATRON_WINDOW) * BOUNDARY_BYTES, err));
    int64_t highest = boundary == 0 ? 0 : index->sequences;
    *end = index->ends[at];
    if (*end >= index->next_sequence && *end <= highest) return LM_OK;
    return lm_refuse(
        err, "%s: document boundary %" PRId64 " is sequence %" PRId64 ", outside %" PRId64 " to %" PRId64 REMAKE,
        index->in.path, boundary, *end, index->next_sequence, highest);
}

lm_status lm_megatron_index_next(int64_t *tokens, lm_megatron_index *index, lm_error *err) {
    int64_t end, before = index->tokens_before;
    *tokens = -1;
    if (index->next_boundary == 0 && index->boundaries > 0) LM_TRY(take_boundary(&end, index, err));
    end = index->next_sequence + 1;
    if (index->next_boundary < index->boundaries) LM_TRY(take_boundary(&end, index, err));
    if (end > index->sequences) return LM_OK;
    while (index->next_sequence < end)
        LM_TRY(take_sequence(index, err));
    *tokens = index->tokens_before - before;
    return LM_OK;
}

void lm_megatron_index_close(lm_megatron_index *index) {
    lm_input_close(&index->in);
}
