/* lm-shard's sorter, in memory so small that buckets are dealt out again and again. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/data/permutation.h"
#include "kernels/random.h"
#include "kernels/tensor.h"
#include "shard/sorter.h"
#include "tests/support/testing.h"
#include "tests/support/token_data.h"

enum { LARGEST_PIECE = 3000 };

static uint16_t token_of(int64_t position, int64_t at) {
    return (uint16_t)lm_random_bits((uint64_t)position, (uint64_t)at);
}

typedef struct {
    const int64_t *lengths; /* by position */
    int64_t position, done;
} expectation;

static lm_status expect_piece(void *context, const lm_document *document, int64_t done, const void *data, int64_t bytes,
                              lm_error *err) {
    (void)err;
    expectation *next = context;
    assert_int_equal(document->position, next->position);
    assert_true(document->bytes == 2 * next->lengths[next->position] && document->text_bytes == 7 * next->position);
    assert_true(done == next->done && bytes > 0 && bytes % 2 == 0 && done + bytes <= document->bytes);
    for (int64_t i = 0; i < bytes / 2; i++)
        if (((const uint16_t *)data)[i] != token_of(next->position, done / 2 + i)) fail();
    next->done = (done + bytes) % document->bytes;
    next->position += next->done == 0;
    return LM_OK;
}

static void put_in_pieces(lm_document_sink sink, int64_t position, int64_t length) {
    lm_document document = {position, 2 * length, 7 * position};
    uint16_t piece[LARGEST_PIECE];
    for (int64_t done = 0, count; done < length; done += count) {
        count = lm_min(length - done, draw(1, LARGEST_PIECE));
        for (int64_t i = 0; i < count; i++)
            piece[i] = token_of(position, done + i);
        expect_ok(sink.put(sink.context, &document, 2 * done, piece, 2 * count, &test_error));
    }
}

static void expect_sorted(const int64_t *lengths, int64_t documents, int64_t memory_bytes, int files) {
    lm_path beside = scratch_path("sorted.h5");
    lm_sorter_spec spec = {documents, 0, memory_bytes, files, beside.text};
    for (int64_t i = 0; i < documents; i++)
        spec.bytes += 2 * lengths[i];
    lm_sorter *sorter;
    expect_ok(lm_sorter_open(&sorter, &spec, &test_error));
    for (int64_t i = 0; i < documents; i++) {
        int64_t position = lm_permute(i, documents, (uint64_t)memory_bytes);
        put_in_pieces(lm_sorter_sink(sorter), position, lengths[position]);
    }
    assert_int_equal(count_files_starting("sorted"), 0);
    expectation next = {lengths};
    expect_ok(lm_sorter_drain(sorter, (lm_document_sink){expect_piece, &next}, &test_error));
    assert_int_equal(next.position, documents);
    lm_sorter_close(sorter);
}

static void any_documents_come_out_in_order(void **state) {
    (void)state;
    for (int trial = 0; trial < 60; trial++) {
        int64_t documents = draw(1, trial % 4 ? 70 : 8000), *lengths = lm_alloc(documents, sizeof *lengths);
        for (int64_t i = 0; i < documents; i++)
            lengths[i] = draw(0, documents) ? draw(1, draw(1, 100)) : draw(1, 200000);
        int64_t memory_bytes = LM_LEAST_SORTER_MEMORY + draw(0, trial % 3 ? 9999 : 999999);
        expect_sorted(lengths, documents, memory_bytes, (int)draw(1, LM_SORTER_FILES));
        free(lengths);
    }
}

static void sizes_at_the_edge_of_the_memory_and_of_a_block(void **state) {
    (void)state;
    for (int64_t length = 1980; length < 2110; length++) {
        expect_sorted((int64_t[]){length}, 1, LM_LEAST_SORTER_MEMORY, 1);
        expect_sorted((int64_t[]){length, 1, 48}, 3, LM_LEAST_SORTER_MEMORY, 2);
    }
}

static void c4_takes_a_few_percent_more_disk(void **state) {
    (void)state;
    lm_sorter_spec c4 = {365000000, 350000000000, 1000 << 20, LM_SORTER_FILES};
    assert_in_range(lm_sorter_extra_disk(&c4), c4.bytes / LM_SORTER_FILES, c4.bytes / 25);
    assert_int_equal(lm_sorter_extra_disk(&(lm_sorter_spec){1000, 1000000, 2000000, LM_SORTER_FILES}), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_documents_come_out_in_order),
        cmocka_unit_test(sizes_at_the_edge_of_the_memory_and_of_a_block),
        cmocka_unit_test(c4_takes_a_few_percent_more_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
