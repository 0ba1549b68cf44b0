#include "tokenize/rerun.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/formats/file_hash.h"
#include "common/formats/token_writer.h"
#include "tokenize/ownership.h"
#include "tokenize/threads.h"

uint64_t lm_settings_hash(const lm_tokenize_work *work, lm_input_form form) {
    const lm_reading *reading = work->reading;
    bool by_split = form == LM_FORM_TEXT && !reading->separator;
    /* Alone, --strict and --skip_bad each decide only whether there is a result, which the origin's counts tell. */
    int64_t numbers[5 + LM_SPECIAL_TOKENS] = {work->token_bytes, work->specials, form,
                                              by_split ? (int64_t)reading->split : -1,
                                              reading->strict && reading->skip_bad};
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++)
        numbers[LM_COUNT_OF(numbers) - 1 - role] = work->files->special[role].id;
    const char *text = form != LM_FORM_TEXT ? reading->text_field : by_split ? "" : reading->separator;
    return XXH3_64bits_withSeed(text, strlen(text), XXH3_64bits_withSeed(numbers, sizeof numbers, work->files->hash));
}

static bool would_be_made(const lm_token_origin *origin, const lm_planned_file *file, const lm_tokenize_work *work) {
    if (origin->input_bytes != file->input->bytes || origin->settings != lm_settings_hash(work, file->form))
        return false;
    if (origin->replaced > 0 && work->reading->strict) return false;
    return (origin->skipped_records == 0 && !origin->cut_short) || work->reading->skip_bad;
}

static bool has_tokens(const char *path, const lm_token_file *listed) {
    lm_input in;
    lm_error ignored;
    bool same =
        !lm_token_file_open_listed(&in, path, listed, path, &ignored) && !lm_token_file_verify(&in, listed, &ignored);
    lm_input_close(&in);
    return same;
}

/* For make and the job scripts, which go by time stamps. */
static void keep_newer(const char *output, const char *input) {
    struct stat made, source;
    if (stat(output, &made) != 0 || stat(input, &source) != 0) return;
    bool older = made.st_mtim.tv_sec == source.st_mtim.tv_sec ? made.st_mtim.tv_nsec < source.st_mtim.tv_nsec
                                                              : made.st_mtim.tv_sec < source.st_mtim.tv_sec;
    if (older) utimensat(AT_FDCWD, output, NULL, 0);
}

/* Whatever is wrong with an output of ours, the answer is to make it again. That includes text in another encoding,
 * which the first release turned into U+FFFD. */
static lm_status examine(void *context, int64_t number, lm_error *err) {
    const lm_tokenize_work *work = context;
    lm_planned_file *file = &work->plan->files[number];
    lm_token_index index;
    lm_token_origin origin;
    file->is_finished =
        !work->overwrites && lm_path_exists(file->bin) && !lm_token_writer_recall(&index, &origin, file->bin, err) &&
        would_be_made(&origin, file, work) && !lm_may_be_misencoded(origin.replaced, index.table.text_bytes) &&
        lm_input_is_unchanged(file, &origin) && has_tokens(file->bin, &index.file);
    file->replaces = !file->is_finished && !work->overwrites && lm_path_exists(file->bin);
    if (!file->is_finished) return lm_check_tokens_replaceable(file, work, err);
    lm_flaws flaws = {origin.replaced, origin.skipped_records, origin.skipped_bytes, origin.cut_short};
    file->counts = (lm_text_counts){1, index.table.documents, index.table.text_bytes, index.table.tokens, flaws};
    keep_newer(file->bin, file->input->path);
    return LM_OK;
}

lm_status lm_examine_earlier_outputs(const lm_tokenize_work *work, lm_error *err) {
    return lm_for_each_file(work->threads, work->plan->count, examine, (void *)work,
                            work->shows_progress ? "checking earlier outputs" : NULL, err);
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* One pass over the folder, since one for each of C4's files would list a million names. */
void lm_remove_leftovers(const lm_tokenize_plan *plan) {
    lm_path_list names;
    if (!lm_list_folder(&names, plan->folder, NULL)) return;
    const char **outputs = lm_alloc(plan->count, sizeof *outputs);
    for (int64_t i = 0; i < plan->count; i++)
        outputs[i] = plan->files[i].bin;
    qsort(outputs, (size_t)plan->count, sizeof *outputs, compare_paths);
    for (int64_t i = 0; i < names.count; i++) {
        lm_path name;
        int process;
        if (!lm_is_token_temporary(&name, &process, names.items[i])) continue;
        lm_path bin = lm_path_join(plan->folder, name.text);
        bool is_planned =
            bsearch(&(const char *){bin.text}, outputs, (size_t)plan->count, sizeof *outputs, compare_paths);
        bool is_alive = process > 0 && process != getpid() && kill(process, 0) == 0;
        if (is_planned && !is_alive) unlink(lm_path_join(plan->folder, names.items[i]).text);
    }
    free(outputs);
    lm_path_list_free(&names);
}
