/* The token at position p has the id p, so a batch shows where each of its tokens came from. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/data/loader.h"
#include "kernels/counts.h"
#include "tests/support/testing.h"
#include "tests/support/token_data.h"

enum { MAX_T = 24, MAX_ROWS = 64, MAX_POSITIONS = MAX_T * MAX_ROWS };

typedef struct {
    int32_t token, target, position;
} slot;

typedef struct {
    int64_t count;
    slot slots[MAX_POSITIONS];
} slot_list;

static token_data data;
static lm_corpus corpus;

static int open_corpus(void **state) {
    (void)state;
    data = token_data_make(150, 40, 0);
    return (int)lm_corpus_open(&corpus, token_data_write_dataset(&data, "rows.h5", 2, 97).text, &test_error);
}

static int close_corpus(void **state) {
    (void)state;
    lm_corpus_close(&corpus);
    token_data_free(&data);
    return 0;
}

static lm_loader_spec draw_spec(lm_layout layout, bool shuffle) {
    int64_t length = draw(layout == LM_LAYOUT_PAD ? 2 : 1, MAX_T);
    return (lm_loader_spec){layout, length, shuffle, (uint64_t)draw(0, 999), data.tokens, length, MAX_ROWS, 0, 1};
}

static bool starts_document(int64_t position) {
    for (int64_t d = 0; d < data.documents; d++)
        if (data.starts[d] == position) return true;
    return false;
}

/* The definition of the layouts. Returns the tokens that the row counts as. */
static int64_t define_row(slot_list *list, lm_layout layout, int32_t length, int32_t row) {
    if (layout == LM_LAYOUT_PAD) {
        int32_t first = (int32_t)data.starts[row], end = (int32_t)data.starts[row + 1],
                kept = (int32_t)lm_min(end - first, length);
        for (int32_t i = 0; i + 1 < kept; i++)
            list->slots[list->count++] = (slot){first + i, i + 2 == kept ? end - 1 : first + i + 1, i};
        return kept;
    }
    for (int32_t p = row * length, position = 0; p < (row + 1) * length; p++) {
        if (layout == LM_LAYOUT_PACK && starts_document(p + 1))
            position = 0;
        else
            list->slots[list->count++] = (slot){p, p + 1, position++};
    }
    return length;
}

/* Appends a micro-batch, checks its structure, and returns its size. */
static int64_t collect(slot_list *list, lm_loader *loader, int64_t index) {
    lm_batch batch;
    expect_ok(lm_loader_read(loader, &batch, index, &test_error));
    assert_in_range(batch.count, 0, loader->spec.capacity);
    assert_true(batch.cu_seqlens[0] == 0 && batch.cu_seqlens[batch.sequences] == batch.count);
    for (int64_t s = 0; s < batch.sequences; s++) {
        assert_true(batch.cu_seqlens[s] < batch.cu_seqlens[s + 1]);
        for (int32_t i = batch.cu_seqlens[s]; i < batch.cu_seqlens[s + 1]; i++) {
            assert_int_equal(batch.positions[i], i - batch.cu_seqlens[s]);
            list->slots[list->count++] = (slot){batch.tokens[i], batch.targets[i], batch.positions[i]};
        }
    }
    return batch.count;
}

/* The global batch on one rank, in one micro-batch. */
static lm_global_batch read_whole(slot_list *list, lm_loader_spec spec, int64_t first_row, int64_t rows) {
    lm_loader loader;
    lm_global_batch global;
    spec.capacity = MAX_POSITIONS;
    list->count = 0;
    expect_ok(lm_loader_open(&loader, &corpus, spec, &test_error));
    expect_ok(lm_loader_select(&loader, &global, first_row, rows, &test_error));
    assert_int_equal(global.micro_batches, 1);
    assert_int_equal(collect(list, &loader, 0), global.targets);
    lm_loader_close(&loader);
    return global;
}

static int64_t rows_in_epoch(lm_loader_spec spec) {
    return spec.layout == LM_LAYOUT_PAD ? data.documents : (data.tokens - 1) / spec.max_length;
}

static void expect_same(const slot_list *got, const slot_list *wanted) {
    assert_int_equal(got->count, wanted->count);
    assert_memory_equal(got->slots, wanted->slots, (size_t)got->count * sizeof(slot));
}

static void each_layout_matches_its_definition(void **state) {
    (void)state;
    for (int trial = 0; trial < 300; trial++) {
        lm_loader_spec spec = draw_spec(trial % 3, false);
        int64_t first = draw(0, trial % 2 ? 500 : INT64_C(1) << 60), rows = draw(0, MAX_ROWS), tokens = 0;
        slot_list got, wanted = {0};
        for (int64_t i = first; i < first + rows; i++)
            tokens += define_row(&wanted, spec.layout, (int32_t)spec.max_length, (int32_t)(i % rows_in_epoch(spec)));
        assert_int_equal(read_whole(&got, spec, first, rows).tokens, tokens);
        expect_same(&got, &wanted);
    }
}

static void every_row_comes_once_an_epoch_in_a_new_order(void **state) {
    (void)state;
    for (int trial = 0; trial < 12; trial++) {
        lm_loader_spec spec = draw_spec(trial % 3, true);
        int64_t rows = rows_in_epoch(spec), start = draw(0, INT64_C(1) << 40) * rows;
        int *uses = lm_alloc(data.tokens, sizeof *uses);
        slot_list list, next;
        for (int64_t done = 0, count; done < rows; done += count) {
            count = draw(1, lm_min(rows - done, MAX_ROWS));
            read_whole(&list, spec, start + done, count);
            for (int64_t i = 0; i < list.count; i++)
                uses[list.slots[i].token]++;
        }
        for (int32_t row = 0; row < rows; row++) {
            list.count = 0;
            define_row(&list, spec.layout, (int32_t)spec.max_length, row);
            for (int64_t i = 0; i < list.count; i++)
                uses[list.slots[i].token]--;
        }
        for (int64_t p = 0; p < data.tokens; p++)
            assert_int_equal(uses[p], 0);
        free(uses);

        read_whole(&list, spec, start, MAX_ROWS);
        read_whole(&next, spec, start + rows, MAX_ROWS);
        assert_memory_not_equal(list.slots, next.slots, 10 * sizeof(slot));
        spec.seed++;
        read_whole(&next, spec, start, MAX_ROWS);
        assert_memory_not_equal(list.slots, next.slots, 10 * sizeof(slot));
    }
}

static int by_token(const void *a, const void *b) {
    return ((const slot *)a)->token - ((const slot *)b)->token;
}

/* Appends a rank's share, and returns how many micro-batches it came in. */
static int64_t collect_rank(slot_list *list, lm_loader_spec spec, int64_t first, int64_t rows, lm_global_batch whole) {
    lm_loader loader;
    lm_global_batch global;
    expect_ok(lm_loader_open(&loader, &corpus, spec, &test_error));
    expect_ok(lm_loader_select(&loader, &global, first, rows, &test_error));
    assert_true(global.targets == whole.targets && global.tokens == whole.tokens);
    int64_t least = INT64_MAX, most = 0;
    for (int64_t index = 0; index < global.micro_batches; index++) {
        int64_t count = collect(list, &loader, index);
        least = lm_min(least, count);
        most = lm_max(most, count);
    }
    assert_in_range(most - least, 0, spec.max_length);
    lm_loader_close(&loader);
    return global.micro_batches;
}

static void ranks_and_capacity_only_divide_the_batch(void **state) {
    (void)state;
    for (int trial = 0; trial < 600; trial++) {
        lm_loader_spec spec = draw_spec(trial % 3, true);
        int64_t first = draw(0, 10000), rows = draw(1, draw(1, MAX_ROWS)), length = spec.max_length;
        slot_list whole, parts = {0};
        lm_global_batch global = read_whole(&whole, spec, first, rows);

        spec.world_size = (int)draw(1, 9);
        spec.capacity = draw(length, 5 * length);
        int64_t least = INT64_MAX, most = 0, micro_batches = 0;
        for (spec.rank = 0; spec.rank < spec.world_size; spec.rank++) {
            int64_t before = parts.count, found = collect_rank(&parts, spec, first, rows, global);
            if (spec.rank == 0) micro_batches = found;
            assert_int_equal(found, micro_batches);
            least = lm_min(least, parts.count - before);
            most = lm_max(most, parts.count - before);
        }
        assert_in_range(most - least, 0, length);
        /* With one fewer, some micro-batch overflowed, and the others were within a row of it. */
        assert_true(micro_batches == 1 || most > (micro_batches - 1) * (spec.capacity - length));
        int64_t full_rows = spec.world_size * (spec.capacity / length);
        if (spec.layout == LM_LAYOUT_STREAM) assert_int_equal(micro_batches, (rows + full_rows - 1) / full_rows);

        qsort(whole.slots, (size_t)whole.count, sizeof(slot), by_token);
        qsort(parts.slots, (size_t)parts.count, sizeof(slot), by_token);
        expect_same(&parts, &whole);
    }
}

static void rows_for_gives_the_fewest_rows(void **state) {
    (void)state;
    for (int trial = 0; trial < 90; trial++) {
        lm_loader loader;
        expect_ok(lm_loader_open(&loader, &corpus, draw_spec(trial % 3, false), &test_error));
        int64_t targets = draw(0, draw(0, 2 * data.tokens)), rows;
        int32_t wanted = 0;
        slot_list row;
        for (int64_t found = 0; found < targets && wanted < loader.sequences; found += row.count) {
            row.count = 0;
            define_row(&row, loader.spec.layout, (int32_t)loader.spec.max_length, wanted++);
        }
        expect_ok(lm_loader_sequences_for(&loader, &rows, targets, &test_error));
        assert_int_equal(rows, wanted);
        lm_loader_close(&loader);
    }
}

static void an_index_refuses_what_it_cannot_give(void **state) {
    (void)state;
    lm_loader loader;
    lm_loader_spec spec = {LM_LAYOUT_DEFAULT, 1, .vocab_size = data.tokens, .capacity = 9999, .max_sequences = 1,
                           .world_size = 1};
    expect_refusal(lm_loader_open(&loader, &corpus, spec, &test_error), "--max_length to at least 2");
    spec.layout = LM_LAYOUT_PACK;
    spec.max_length = data.tokens;
    expect_refusal(lm_loader_open(&loader, &corpus, spec, &test_error), "lower --max_length");
    spec.max_length--;
    spec.vocab_size--;
    expect_refusal(lm_loader_open(&loader, &corpus, spec, &test_error), "rows.h5: document 149 ");
    assert_non_null(strstr(test_error.message, lm_path_of("vocab_size to at least %d in", (int)data.tokens).text));
}

static void a_bare_file_streams_and_has_its_ids_checked_as_read(void **state) {
    (void)state;
    lm_path path = sparse_token_file("bare.bin", 20240801, 0, 0, 1024 + 4 * 13);
    overwrite_bytes(path.text, 1024 + 4 * 7, (uint32_t[]){100, 0, 0, 0, 0, UINT32_MAX}, 24);
    lm_corpus bare;
    lm_loader loader;
    lm_loader_spec spec = {LM_LAYOUT_PAD, 4, .vocab_size = 100, .capacity = 8, .max_sequences = 2, .world_size = 1};
    expect_ok(lm_corpus_open(&bare, path.text, &test_error));
    expect_refusal(lm_loader_open(&loader, &bare, spec, &test_error), "use --layout stream");
    spec.layout = LM_LAYOUT_PACK;
    expect_refusal(lm_loader_open(&loader, &bare, spec, &test_error), "use --layout stream");
    spec.layout = LM_LAYOUT_DEFAULT;
    expect_ok(lm_loader_open(&loader, &bare, spec, &test_error));
    assert_true(loader.spec.layout == LM_LAYOUT_STREAM && loader.sequences == 3);

    lm_global_batch global;
    lm_batch batch;
    expect_ok(lm_loader_select(&loader, &global, 0, 2, &test_error));
    expect_refusal(lm_loader_read(&loader, &batch, 0, &test_error), "bare.bin: token 7 (counting from 0): id 100 ");
    assert_true(batch.count == 0 && batch.sequences == 0);
    expect_ok(lm_loader_select(&loader, &global, 2, 1, &test_error));
    expect_refusal(lm_loader_read(&loader, &batch, 0, &test_error), "id 4294967295 ");
    lm_loader_close(&loader);
    lm_corpus_close(&bare);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_layout_matches_its_definition),
        cmocka_unit_test(every_row_comes_once_an_epoch_in_a_new_order),
        cmocka_unit_test(ranks_and_capacity_only_divide_the_batch),
        cmocka_unit_test(rows_for_gives_the_fewest_rows),
        cmocka_unit_test(an_index_refuses_what_it_cannot_give),
        cmocka_unit_test(a_bare_file_streams_and_has_its_ids_checked_as_read),
    };
    return cmocka_run_group_tests(tests, open_corpus, close_corpus);
}
