#include "tokenize/parts.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/formats/token_writer.h"
#include "kernels/counts.h"
#include "tokenize/ownership.h"
#include "tokenize/threads.h"
#include "tokenize/workers.h"

enum {
    /* Joining copies the tokens once more, which pays only where one decoding thread cannot feed the others. */
    THREADS_PER_PART = 8,
    LEAST_PART_BYTES = 1 << 20,
    SAMPLED_BLOCKS = 16,
    JOINED_DOCUMENTS = 4096,
    JOINED_TOKENS = 1 << 18,
};

/* A part is called ".part-OUTPUT-KEY-FIRST-END.bin". OUTPUT is a hash of the output's name, which may be as long as a
 * name can be. This returns the name up to KEY. */
static lm_path output_prefix(const lm_planned_file *file) {
    lm_path name = lm_path_name(file->bin);
    return lm_path_of(".part-%016" PRIx64 "-", XXH3_64bits(name.text, strlen(name.text)));
}

/* This gives the name up to FIRST. The key keeps apart what earlier runs left of another input or other options. */
static lm_status run_prefix(lm_path *prefix, const lm_planned_file *file, const lm_tokenize_work *work, lm_error *err) {
    lm_input in;
    uint64_t numbers[] = {0, lm_settings_hash(work, file->form), work->reading->skip_bad, work->reading->strict};
    lm_status status = lm_input_open(&in, file->input->path, err);
    if (!status) status = lm_file_sample_hash(&numbers[0], &in, SAMPLED_BLOCKS, err);
    lm_input_close(&in);
    *prefix = lm_path_of("%s%016" PRIx64 "-", output_prefix(file).text, XXH3_64bits(numbers, sizeof numbers));
    return status;
}

/* This plans this process's parts of the file. One that a stopped run has finished is kept. */
static lm_status add_parts(lm_tokenize_plan *parts, lm_planned_file *file, int64_t count, const lm_tokenize_work *work,
                           lm_error *err) {
    int64_t first = file->groups * file->share / file->shares, end = file->groups * (file->share + 1) / file->shares;
    int64_t bytes = file->input->bytes / file->shares;
    count = lm_max(1, lm_min(count, lm_min(end - first, bytes / LEAST_PART_BYTES)));
    if (count == 1 && file->shares == 1) {
        parts->files[parts->count] = *file;
        parts->files[parts->count].bin = lm_format("%s", file->bin);
        parts->files[parts->count++].whole = file;
        return LM_OK;
    }
    lm_path prefix;
    LM_TRY(run_prefix(&prefix, file, work, err));
    file->is_divided = true;
    for (int64_t i = 0; i < count; i++) {
        lm_planned_file *part = &parts->files[parts->count++];
        *part = *file;
        part->whole = file;
        part->first_group = first + (end - first) * i / count;
        part->end_group = first + (end - first) * (i + 1) / count;
        part->bin = lm_format("%s%" PRId64 "-%" PRId64 ".bin", lm_path_join(parts->folder, prefix.text).text,
                              part->first_group, part->end_group);
        lm_token_index index;
        lm_token_origin origin;
        part->is_finished =
            !work->overwrites && lm_path_exists(part->bin) && !lm_token_writer_recall(&index, &origin, part->bin, err);
        if (part->is_finished) part->counts = lm_recorded_counts(&index, &origin);
    }
    return LM_OK;
}

static lm_status plan_parts(lm_tokenize_plan *parts, const lm_tokenize_work *work, lm_error *err) {
    const lm_tokenize_plan *plan = work->plan;
    int64_t to_do = 0;
    for (int64_t i = 0; i < plan->count; i++)
        to_do += !plan->files[i].is_finished;
    int64_t most_parts = 1 + (work->threads - 1) / (THREADS_PER_PART * lm_max(to_do, 1));
    *parts = (lm_tokenize_plan){plan->folder, lm_alloc(to_do * most_parts, sizeof *parts->files)};
    for (int64_t i = 0; i < plan->count; i++)
        if (!plan->files[i].is_finished) LM_TRY(add_parts(parts, &plan->files[i], most_parts, work, err));
    return LM_OK;
}

/* This finds published parts that follow each other from the first row group to the last, and appends their paths from
 * the last backwards. Runs that divided the file otherwise may have left parts that lead nowhere. */
static bool find_chain(lm_path_list *chain, const lm_planned_file *file, const char *folder, const char *prefix) {
    lm_path_list names;
    if (!lm_list_folder(&names, folder, lm_path_of("%s*[0-9].bin", prefix).text)) return false;
    const char **ending_at = lm_alloc(file->groups + 1, sizeof *ending_at); /* Parts lead from group 0 to these. */
    int64_t *first_of = lm_alloc(file->groups + 1, sizeof *first_of);
    for (bool grew = true; grew;) {
        grew = false;
        for (int64_t i = 0; i < names.count; i++) {
            char *rest;
            int64_t first = strtoll(names.items[i] + strlen(prefix), &rest, 10), end = strtoll(rest + 1, NULL, 10);
            if (first < 0 || end <= first || end > file->groups || ending_at[end]) continue;
            if (first > 0 && !ending_at[first]) continue;
            ending_at[end] = names.items[i];
            first_of[end] = first;
            grew = true;
        }
    }
    for (int64_t end = file->groups; ending_at[end]; end = first_of[end])
        lm_path_list_add(chain, lm_path_join(folder, ending_at[end]).text);
    free(ending_at);
    free(first_of);
    lm_path_list_free(&names);
    return chain->count > 0;
}

/* This appends `count` documents. offsets[kind] has their count + 1 running totals. */
static lm_status copy_documents(lm_token_writer *writer, lm_ids *ids, int64_t (*offsets)[JOINED_DOCUMENTS + 1],
                                int64_t count, const lm_input *bin, const lm_input *index_file,
                                const lm_token_index *index, lm_error *err) {
    const int64_t *tokens = offsets[LM_TOKEN_OFFSETS], *text = offsets[LM_TEXT_OFFSETS];
    for (int64_t first = 0, end = 0; first < count; first = end) {
        while (end < count && tokens[end] - tokens[first] < JOINED_TOKENS)
            end++;
        int64_t length = tokens[end] - tokens[first];
        LM_TRY(
            lm_token_file_read(lm_ids_reserve(ids, length), bin, &index->file, index_file, tokens[first], length, err));
        for (int64_t i = first; i < end; i++)
            LM_TRY(lm_token_writer_add(writer, ids->data + tokens[i] - tokens[first], tokens[i + 1] - tokens[i],
                                       text[i + 1] - text[i], err));
    }
    return LM_OK;
}

/* This appends a part's documents to the writer, and adds its origin and its counts to the sums. */
static lm_status copy_part(lm_token_writer *writer, uint64_t *checksum, lm_text_counts *sum, const char *path,
                           lm_error *err) {
    lm_token_index index;
    lm_token_origin origin;
    LM_TRY(lm_token_writer_recall(&index, &origin, path, err));
    lm_text_counts counts = lm_recorded_counts(&index, &origin);
    lm_text_counts_add(sum, &counts);
    *checksum += origin.input_checksum;
    if (counts.documents == 0) return LM_OK;

    lm_input bin = {0}, index_file;
    lm_ids ids = {0};
    int64_t(*offsets)[JOINED_DOCUMENTS + 1] = lm_alloc(LM_OFFSET_KINDS, sizeof *offsets);
    lm_status status = lm_input_open(&index_file, lm_token_paths_of(path).index.text, err);
    if (!status) status = lm_token_file_open_listed(&bin, path, &index.file, index_file.path, err);
    for (int64_t first = 0; !status && first < counts.documents; first += JOINED_DOCUMENTS) {
        int64_t count = lm_min(JOINED_DOCUMENTS, counts.documents - first);
        for (int kind = 0; kind < LM_OFFSET_KINDS && !status; kind++)
            status = lm_document_table_read(offsets[kind], &index.table, &index_file, kind, first, count + 1, err);
        if (!status) status = copy_documents(writer, &ids, offsets, count, &bin, &index_file, &index, err);
    }
    free(offsets);
    free(ids.data);
    lm_input_close(&bin);
    lm_input_close(&index_file);
    return status;
}

static lm_status write_whole(lm_planned_file *file, const lm_path_list *chain, const lm_tokenize_work *work,
                             lm_error *err) {
    lm_token_writer *writer;
    lm_text_counts sum = {0};
    lm_token_origin origin = {file->input->bytes, .settings = lm_settings_hash(work, file->form)};
    lm_status status = lm_token_writer_open(&writer, file->bin, work->token_bytes, work->files, err);
    for (int64_t i = chain->count - 1; i >= 0 && !status; i--)
        if (copy_part(writer, &origin.input_checksum, &sum, chain->items[i], err))
            status = lm_fail(err, "%s: its parts cannot be joined, so run this again: %s", file->bin, err->message);
    if (!status && sum.documents == 0) {
        status = lm_refuse(err, "%s: no row holds a document; leave the file out", file->input->path);
        status = lm_drop_input(&file->counts.flaws, status, work->reading, err);
    } else if (!status) {
        status = lm_publish_output(writer, file, origin, &sum.flaws, work, err);
        file->counts.files = !status;
    }
    lm_token_writer_close(writer);
    return status;
}

/* While other processes may be at work on the file, their temporary files stay. */
static void remove_parts(const lm_planned_file *file, const char *folder, const lm_path_list *names) {
    lm_path prefix = output_prefix(file);
    for (int64_t i = 0; i < names->count; i++) {
        const char *name = names->items[i];
        bool is_published = lm_ends_with(name, ".bin") || lm_ends_with(name, ".h5");
        if (strncmp(name, prefix.text, strlen(prefix.text)) == 0 && (is_published || file->shares == 1))
            unlink(lm_path_join(folder, name).text);
    }
}

/* Two processes may find all the parts at once. The one that can rename the first part's files joins them. */
static bool take_first_part(lm_path_list *chain) {
    char **first = &chain->items[chain->count - 1];
    lm_token_paths from = lm_token_paths_of(*first), to = lm_token_paths_of(lm_path_of("%s.taken.bin", *first).text);
    if (rename(from.bin.text, to.bin.text) != 0 || rename(from.index.text, to.index.text) != 0) return false;
    free(*first);
    *first = lm_format("%s", to.bin.text);
    return true;
}

static lm_status join(const lm_tokenize_work *work, lm_planned_file *file, lm_error *err) {
    if (!file->is_divided || file->counts.flaws.dropped_files > 0) return LM_OK;
    lm_path prefix;
    lm_path_list chain = {0};
    LM_TRY(run_prefix(&prefix, file, work, err));
    lm_status status = LM_OK;
    file->awaits_others = !find_chain(&chain, file, work->plan->folder, prefix.text) || !take_first_part(&chain);
    if (!file->awaits_others) status = write_whole(file, &chain, work, err);
    lm_path_list_free(&chain);
    if (!file->awaits_others || file->shares > 1) return status;
    return lm_fail(err, "%s: its parts are gone, or its input has changed; run this again, and only once at a time",
                   file->bin);
}

/* A file is skipped once, however many of its parts are damaged. */
static void gather_counts(const lm_tokenize_plan *parts) {
    for (const lm_planned_file *part = parts->files; part < parts->files + parts->count; part++) {
        lm_planned_file *file = part->whole;
        lm_text_counts_add(&file->counts, &part->counts);
        file->form = part->form;
        if (!file->is_divided) continue;
        file->counts.files = 0;
        if (file->counts.flaws.dropped_files > 0) file->counts = (lm_text_counts){.flaws.dropped_files = 1};
    }
}

lm_status lm_tokenize_in_parts(const lm_tokenize_work *work, lm_error *err) {
    const lm_tokenize_plan *plan = work->plan;
    lm_tokenize_plan parts;
    lm_tokenize_work of_parts = *work;
    of_parts.plan = &parts;
    lm_status status = plan_parts(&parts, work, err);
    for (int64_t i = 0; i < plan->count; i++)
        plan->files[i].awaits_others = plan->files[i].shares > 1 && !plan->files[i].is_finished;
    if (!status) lm_remove_leftovers(&parts);
    if (!status) status = lm_tokenize_files(&of_parts, err);
    gather_counts(&parts);
    if (!status) status = lm_for_each_file(work, join, NULL, err);
    lm_tokenize_plan_free(&parts);

    lm_path_list names;
    lm_list_folder(&names, plan->folder, ".part-*");
    for (const lm_planned_file *file = plan->files; file < plan->files + plan->count && names.count > 0; file++)
        if (!file->awaits_others) remove_parts(file, plan->folder, &names);
    lm_path_list_free(&names);
    return status;
}
