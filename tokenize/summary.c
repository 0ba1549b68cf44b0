#include "tokenize/summary.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/base/results.h"
#include "common/documents/file_names.h"

/* An input that shares its name with a newcomer gets a longer one, and lm-shard would then read its tokens twice. */
static void log_older_names(const lm_tokenize_plan *plan, const lm_inputs *inputs) {
    if (plan->count < inputs->count) return;
    for (const lm_planned_file *file = plan->files; file < plan->files + plan->count; file++) {
        lm_path plain = lm_path_of("%s.bin", lm_path_join(plan->folder, lm_bare_name(file->input->path).text).text);
        if (file->is_finished || strcmp(plain.text, file->bin) == 0 || !lm_path_exists(plain.text)) continue;
        bool is_planned = false;
        for (int64_t i = 0; i < plan->count; i++)
            is_planned |= strcmp(plain.text, plan->files[i].bin) == 0;
        if (!is_planned)
            lm_log("%s became %s; remove %s if an earlier run made it from the same text", file->input->path, file->bin,
                   plain.text);
    }
}

static void log_choices(const lm_tokenize_plan *plan, const lm_reading *reading) {
    int64_t replaced = 0, plain = 0, json = 0;
    for (const lm_planned_file *file = plan->files; file < plan->files + plan->count; file++) {
        bool replaces = file->replaces && file->counts.files > 0, is_pipe = file->input->bytes < 0;
        if (replaces && is_pipe)
            lm_log("%s: replaced an earlier output; to keep several pipes, give each its own --stdin_name", file->bin);
        replaced += replaces && !is_pipe;
        plain += file->form == LM_FORM_TEXT;
        json += file->form == LM_FORM_JSON_LINES || file->form == LM_FORM_JSON_ARRAY;
    }
    bool by_line = reading->split == LM_SPLIT_LINE && !reading->separator;
    if (by_line && plain > 0)
        lm_log("files read as plain text with a document on each line (see --split): %" PRId64, plain);
    if (!by_line && plain == 0 && json > 0)
        lm_log("--%s has no effect, as the inputs are JSON, where each record is a document",
               reading->separator ? "separator" : "split");
    if (json == 0 && plain > 0 && strcmp(reading->text_field, "text") != 0)
        lm_log("--text_field has no effect, as the inputs are read as plain text (see --format)");
    if (replaced > 0)
        lm_log("outputs replaced, which were damaged, or whose input, tokenizer or options have changed: %" PRId64,
               replaced);
}

lm_status lm_summarize(const lm_tokenize_work *work, const lm_inputs *inputs, lm_partition partition, double seconds,
                       lm_error *err) {
    const lm_tokenize_plan *plan = work->plan;
    lm_text_counts total = {0}, earlier = {0};
    for (const lm_planned_file *file = plan->files; file < plan->files + plan->count; file++) {
        lm_text_counts_add(&total, &file->counts);
        if (file->is_finished) lm_text_counts_add(&earlier, &file->counts);
    }
    if (total.flaws.dropped_files == inputs->count && inputs->count > 0)
        return lm_refuse(err, "every input was skipped; see the lines above");
    if (partition.is_first_rank) lm_inputs_log_strays(inputs);
    log_choices(plan, work->reading);
    log_older_names(plan, inputs);
    lm_flaws_log(&total.flaws);

    printf("%s: %" PRId64 " file%s, %" PRId64 " documents, %" PRId64 " tokens (uint%d), from %s of text", plan->folder,
           total.files, total.files == 1 ? "" : "s", total.documents, total.tokens, 8 * work->token_bytes,
           lm_bytes_text((double)total.text_bytes).text);
    if (total.files > earlier.files)
        printf(" in %s (%.0f MB/s)", lm_duration_text(seconds).text,
               (double)(total.text_bytes - earlier.text_bytes) / seconds / 1e6);
    if (earlier.files > 0) printf("; %" PRId64 " already finished", earlier.files);
    if (work->reading->skip_bad)
        printf("; skipped %" PRId64 " records, %" PRId64 " files and the ends of %" PRId64, total.flaws.skipped_records,
               total.flaws.dropped_files, total.flaws.cut_files);
    if (partition.count > 1)
        printf("; task %" PRId64 " of %" PRId64 ", with %" PRId64 " of the %" PRId64 " inputs", partition.index,
               partition.count, plan->count, inputs->count);
    printf("\n");
    return lm_flush_results(err);
}
