#include "common/formats/save_dir.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"

static const char PREFIX[] = "model_", DRAFT[] = ".partial", DELETING[] = ".deleting";
enum { MAX_STEP_DIGITS = 18, ALWAYS_INSPECTED = 8 };

static lm_path name_of(int64_t step, const char *suffix) {
    return lm_path_of("%s%" PRId64 "%s", PREFIX, step, suffix);
}

static lm_path path_of(const char *save_dir, int64_t step, const char *suffix) {
    return lm_path_join(save_dir, name_of(step, suffix).text);
}

lm_path lm_checkpoint_path(const char *save_dir, int64_t step) {
    return path_of(save_dir, step, "");
}

lm_path lm_checkpoint_draft_path(const char *save_dir, int64_t step) {
    return path_of(save_dir, step, DRAFT);
}

static int compare_descending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a < b) - (a > b);
}

static void add_step(lm_step_list *steps, int64_t step) {
    steps->items = lm_grow(steps->items, &steps->capacity, steps->count + 1, sizeof *steps->items);
    steps->items[steps->count++] = step;
}

/* This returns the step of "model_<step><suffix>", or -1. */
static int64_t step_in_name(const char *name, const char *suffix) {
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0) return -1;
    const char *digits = name + strlen(PREFIX);
    size_t length = strspn(digits, "0123456789");
    bool is_plain = length > 0 && length <= MAX_STEP_DIGITS && (digits[0] != '0' || length == 1);
    return is_plain && strcmp(digits + length, suffix) == 0 ? strtoll(digits, NULL, 10) : -1;
}

/* This lists the steps below `bound` for which save_dir has "model_<step><suffix>". It gives errno for a folder that
 * cannot be read, and the list is then empty. Clearing ignores that, since it can be left to a later time. */
static int list_steps(lm_step_list *steps, const char *save_dir, const char *suffix, int64_t bound) {
    *steps = (lm_step_list){0};
    lm_path_list names;
    if (!lm_list_folder(&names, save_dir, NULL)) return errno;
    for (int64_t i = 0; i < names.count; i++) {
        int64_t step = step_in_name(names.items[i], suffix);
        if (step >= 0 && step < bound) add_step(steps, step);
    }
    lm_path_list_free(&names);
    if (steps->count > 0) qsort(steps->items, (size_t)steps->count, sizeof *steps->items, compare_descending);
    return 0;
}

static lm_status newest_step_below(int64_t *newest, const char *save_dir, int64_t bound, lm_error *err) {
    lm_step_list steps;
    int code = list_steps(&steps, save_dir, "", bound);
    *newest = steps.count > 0 ? steps.items[0] : -1;
    free(steps.items);
    return code == 0 || code == ENOENT || code == ENOTDIR ? LM_OK : lm_read_failure(save_dir, code, err);
}

lm_status lm_save_dir_newest_step(int64_t *step, const char *save_dir, lm_error *err) {
    return newest_step_below(step, save_dir, INT64_MAX, err);
}

static lm_status agree_alone(const lm_comm *comm, lm_status status, lm_error *err) {
    (void)comm, (void)err;
    return status;
}

static void broadcast_alone(const lm_comm *comm, void *data, int bytes, int root) {
    (void)comm, (void)data, (void)bytes, (void)root;
}

const lm_readers lm_lone_reader = {&(const lm_comm){.world_size = 1}, agree_alone, broadcast_alone};

static lm_status agree_on_damage(lm_damage *damage, lm_status status, lm_readers readers, lm_error *err) {
    LM_TRY(readers.agree(readers.comm, status, err));
    damage->found = readers.agree(readers.comm, damage->found, &damage->cause);
    return LM_OK;
}

static lm_status inspect(lm_damage *damage, const char *folder, int64_t step, lm_checkpoint_part needs,
                         lm_readers readers, lm_error *err) {
    const lm_comm *comm = readers.comm;
    damage->found = LM_OK;
    lm_status status = comm->rank == 0 ? lm_checkpoint_check_sizes(damage, folder, step, needs, err) : LM_OK;
    LM_TRY(agree_on_damage(damage, status, readers, err));
    if (damage->found || readers.checks_sizes_only) return LM_OK;
    status = lm_checkpoint_check_contents(damage, folder, needs, comm->rank, comm->world_size, err);
    return agree_on_damage(damage, status, readers, err);
}

lm_status lm_checkpoint_verify(const char *folder, lm_checkpoint_part needs, lm_readers readers, lm_error *err) {
    lm_damage damage;
    LM_TRY(inspect(&damage, folder, -1, needs, readers, err));
    if (!damage.found) return LM_OK;
    if (damage.found == LM_FAILED) return lm_fail(err, "%s", damage.cause.message);
    return lm_refuse(err, "%s; restore the checkpoint, or name its save_dir for the newest whole one",
                     damage.cause.message);
}

lm_status lm_save_dir_step_below(int64_t *step, const char *save_dir, lm_readers readers, lm_error *err) {
    lm_status status = readers.comm->rank == 0 ? newest_step_below(step, save_dir, *step, err) : LM_OK;
    LM_TRY(readers.agree(readers.comm, status, err));
    readers.broadcast(readers.comm, step, sizeof *step, 0);
    return LM_OK;
}

lm_status lm_save_dir_find(lm_path *found, const char *save_dir, lm_checkpoint_part needs, lm_readers readers,
                           lm_error *err) {
    int64_t step = INT64_MAX;
    lm_damage unread = {0}; /* This is the newest checkpoint that may yet be whole. */
    *found = (lm_path){0};
    LM_TRY(lm_save_dir_step_below(&step, save_dir, readers, err));
    while (step >= 0) {
        lm_damage damage;
        *found = lm_checkpoint_path(save_dir, step);
        LM_TRY(inspect(&damage, found->text, step, needs, readers, err));
        if (!damage.found) break;
        LM_TRY(lm_save_dir_step_below(&step, save_dir, readers, err));
        if (damage.found == LM_FAILED && !unread.found) unread = damage;
        if (step < 0 && unread.found) return lm_fail(err, "%s", unread.cause.message);
        if (step < 0)
            return lm_refuse(err, "%s; no checkpoint in %s is whole: restore one, or use another folder",
                             damage.cause.message, save_dir);
        lm_log("skipping %s: %s", found->text, damage.cause.message);
    }
    return LM_OK;
}

lm_status lm_save_dir_publish(const char *save_dir, int64_t step, lm_error *err) {
    lm_path path = lm_checkpoint_path(save_dir, step);
    struct stat entry;
    if (lstat(path.text, &entry) == 0) LM_TRY(lm_move_aside(path.text, err));
    return lm_publish(lm_checkpoint_draft_path(save_dir, step).text, path.text, err);
}

lm_status lm_save_dir_set_aside_after(const char *save_dir, int64_t step, lm_error *err) {
    lm_step_list steps;
    lm_status status = LM_OK;
    list_steps(&steps, save_dir, "", INT64_MAX);
    for (int64_t i = 0; i < steps.count && steps.items[i] > step && !status; i++) {
        lm_path path = lm_checkpoint_path(save_dir, steps.items[i]);
        if (lm_checkpoint_is_recognised(path.text)) status = lm_move_aside(path.text, err);
    }
    free(steps.items);
    return status;
}

static bool is_folder_itself(const char *path) {
    struct stat entry;
    return lstat(path, &entry) == 0 && S_ISDIR(entry.st_mode);
}

static void finish_deleting(const char *save_dir, int64_t step) {
    lm_path folder = path_of(save_dir, step, DELETING), kept = path_of(save_dir, step, ".kept");
    if (!is_folder_itself(folder.text)) return;
    lm_checkpoint_remove_files(folder.text);
    if (rmdir(folder.text) == 0) return;
    if (!lm_checkpoint_has_state(folder.text) && rename(folder.text, kept.text) == 0)
        lm_log("%s has the files that were in %s but are no part of a checkpoint", kept.text, name_of(step, "").text);
    else
        lm_log("warning: %s cannot be deleted", folder.text);
}

void lm_save_dir_clear_leftovers(const char *save_dir) {
    lm_step_list drafts, withdrawn;
    list_steps(&drafts, save_dir, DRAFT, INT64_MAX);
    list_steps(&withdrawn, save_dir, DELETING, INT64_MAX);
    for (int64_t i = 0; i < drafts.count; i++)
        lm_remove_tree(lm_checkpoint_draft_path(save_dir, drafts.items[i]).text);
    for (int64_t i = 0; i < withdrawn.count; i++)
        finish_deleting(save_dir, withdrawn.items[i]);
    free(drafts.items);
    free(withdrawn.items);
}

static bool is_own_and_whole(const char *folder, int64_t step) {
    lm_damage damage;
    lm_error unused;
    return is_folder_itself(folder) &&
           lm_checkpoint_check_sizes(&damage, folder, step, LM_CHECKPOINT_OPTIMIZER, &unused) == LM_OK && !damage.found;
}

/* The syncs keep the order across a power cut: the newer checkpoint's name arrives, this one's goes, then its files. */
static lm_status withdraw(const char *save_dir, int64_t step, lm_error *err) {
    lm_path folder = lm_checkpoint_path(save_dir, step);
    LM_TRY(lm_sync_path(save_dir, err));
    if (rename(folder.text, path_of(save_dir, step, DELETING).text) != 0) return lm_write_failure(folder.text, err);
    return lm_sync_path(save_dir, err);
}

static void delete_checkpoint(const char *save_dir, int64_t step) {
    lm_error problem;
    if (withdraw(save_dir, step, &problem) == LM_OK)
        finish_deleting(save_dir, step);
    else
        lm_log("warning: %s is not deleted yet: %s", name_of(step, "").text, problem.message);
}

static bool has_step(const lm_step_list *steps, int64_t step) {
    return steps->count > 0 && bsearch(&step, steps->items, (size_t)steps->count, sizeof step, compare_descending);
}

/* A resume would fall back on the newest few, so those are inspected every time, as is one that is to be deleted.
 * For the others an earlier inspection stands, and the files that a save reads do not grow with `count`. */
void lm_save_dir_keep_newest(lm_step_list *kept, const char *save_dir, int64_t step, int64_t count) {
    lm_step_list older, earlier = *kept;
    list_steps(&older, save_dir, "", step);
    *kept = (lm_step_list){0};
    add_step(kept, step);
    for (int64_t i = 0; i < older.count && older.count >= count; i++) {
        int64_t candidate = older.items[i];
        bool is_surplus = kept->count >= count;
        bool is_known = !is_surplus && kept->count > ALWAYS_INSPECTED && has_step(&earlier, candidate);
        if (!is_known && !is_own_and_whole(lm_checkpoint_path(save_dir, candidate).text, candidate)) continue;
        if (is_surplus)
            delete_checkpoint(save_dir, candidate);
        else
            add_step(kept, candidate);
    }
    free(earlier.items);
    free(older.items);
}
