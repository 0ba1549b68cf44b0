#include "common/formats/file_hash.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

enum { SAMPLE_BYTES = 4096, PIECE_BYTES = 1 << 20 };

XXH3_state_t *lm_checksum_start(void) {
    XXH3_state_t *state = XXH3_createState();
    if (XXH3_64bits_reset(state) != XXH_OK) abort(); /* Not even 600 bytes of memory were left. */
    return state;
}

lm_status lm_file_checksum(uint64_t *checksum, const lm_input *in, int64_t offset, int64_t bytes, lm_error *err) {
    XXH3_state_t *state = lm_checksum_start();
    char *piece = lm_alloc(lm_min(bytes, PIECE_BYTES), 1);
    lm_status status = LM_OK;
    for (int64_t done = 0; done < bytes && !status; done += PIECE_BYTES) {
        int64_t count = lm_min(bytes - done, PIECE_BYTES);
        status = lm_input_read(in, piece, offset + done, count, err);
        XXH3_64bits_update(state, piece, (size_t)count);
    }
    free(piece);
    *checksum = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return status;
}

lm_status lm_whole_file_checksum(uint64_t *checksum, const char *path, lm_error *err) {
    lm_input in;
    LM_TRY(lm_input_open(&in, path, err));
    lm_status status = lm_file_checksum(checksum, &in, 0, in.bytes, err);
    lm_input_close(&in);
    return status;
}

lm_status lm_file_sample_hash(uint64_t *hash, const lm_input *in, int blocks, lm_error *err) {
    char block[SAMPLE_BYTES];
    int64_t bytes = lm_min(in->bytes, SAMPLE_BYTES);
    *hash = (uint64_t)in->bytes;
    for (int i = 0; i < blocks; i++) {
        LM_TRY(lm_input_read(in, block, (in->bytes - bytes) * i / (blocks - 1), bytes, err));
        *hash = XXH3_64bits_withSeed(block, (size_t)bytes, *hash);
    }
    return LM_OK;
}

lm_status lm_file_fingerprint(uint64_t *fingerprint, const lm_input *in, lm_error *err) {
    return lm_file_sample_hash(fingerprint, in, 2, err);
}

static uint64_t hash_node(const json_t *value, uint64_t path_hash) {
    uint64_t seed = path_hash + (uint64_t)(json_is_number(value) ? JSON_REAL : json_typeof(value));
    if (json_is_string(value)) return XXH3_64bits_withSeed(json_string_value(value), json_string_length(value), seed);
    double number = json_number_value(value) + 0.0; /* The sum turns -0 into 0. */
    return XXH3_64bits_withSeed(&number, sizeof number, seed);
}

/* The checksum is the sum over all nodes of a hash of the node and the keys that lead to it. */
uint64_t lm_json_checksum(json_t *root) {
    struct visit {
        json_t *value;
        uint64_t path_hash;
    } *pending = lm_alloc(1, sizeof *pending);
    int64_t count = 1, capacity = 1;
    uint64_t sum = 0;
    pending[0].value = root;
    while (count > 0) {
        struct visit at = pending[--count];
        sum += hash_node(at.value, at.path_hash);
        int64_t children = (int64_t)(json_array_size(at.value) + json_object_size(at.value));
        pending = lm_grow(pending, &capacity, count + children, sizeof *pending);
        const char *key;
        uint64_t index;
        json_t *child;
        json_object_foreach(at.value, key, child) {
            pending[count++] = (struct visit){child, XXH3_64bits_withSeed(key, strlen(key), at.path_hash)};
        }
        json_array_foreach(at.value, index, child) {
            pending[count++] = (struct visit){child, XXH3_64bits_withSeed(&index, sizeof index, at.path_hash)};
        }
    }
    free(pending);
    return sum;
}
