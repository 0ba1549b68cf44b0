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

/* The highest step below `bound` for which save_dir has "model_<step><suffix>", or -1. */
static lm_status newest_step_below(int64_t *newest, const char *save_dir, const char *suffix, int64_t bound,
                                   lm_error *err) {
    *newest = -1;
    lm_path_list names;
    if (!lm_list_folder(&names, save_dir, NULL))
        return errno == ENOENT || errno == ENOTDIR ? LM_OK : lm_read_failure(save_dir, errno, err);
    for (int64_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        if (strncmp(name, PREFIX, strlen(PREFIX)) != 0) continue;
        int64_t step = strtoll(name + strlen(PREFIX), NULL, 10);
        if (step < bound && step > *newest && strcmp(name_of(step, suffix).text, name) == 0) *newest = step;
    }
    lm_path_list_free(&names);
    return LM_OK;
}

lm_status lm_save_dir_newest_step(int64_t *step, const char *save_dir, lm_error *err) {
    return newest_step_below(step, save_dir, "", INT64_MAX, err);
}

/* For clearing, which can be left to a later time if the folder cannot be listed. */
static bool step_down(int64_t *step, const char *save_dir, const char *suffix) {
    lm_error unused;
    return newest_step_below(step, save_dir, suffix, *step, &unused) == LM_OK && *step >= 0;
}

static lm_status agree_alone(const lm_ranks *ranks, lm_status status, lm_error *err) {
    (void)ranks, (void)err;
    return status;
}

static void broadcast_alone(const lm_ranks *ranks, void *data, int bytes, int root) {
    (void)ranks, (void)data, (void)bytes, (void)root;
}

const lm_readers lm_lone_reader = {&(const lm_ranks){.count = 1}, agree_alone, broadcast_alone};

static lm_status share_finding(lm_damage *damage, lm_status status, lm_readers readers, lm_error *err) {
    LM_TRY(readers.agree(readers.ranks, status, err));
    damage->found = readers.agree(readers.ranks, damage->found, &damage->cause);
    return LM_OK;
}

static lm_status inspect(lm_damage *damage, const char *folder, int64_t step, lm_checkpoint_part needs,
                         lm_readers readers, lm_error *err) {
    const lm_ranks *ranks = readers.ranks;
    damage->found = LM_OK;
    lm_status status = ranks->rank == 0 ? lm_checkpoint_check_sizes(damage, folder, step, needs, err) : LM_OK;
    LM_TRY(share_finding(damage, status, readers, err));
    if (damage->found || readers.checks_sizes_only) return LM_OK;
    status = lm_checkpoint_check_contents(damage, folder, needs, ranks->rank, ranks->count, err);
    return share_finding(damage, status, readers, err);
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
    lm_status status = readers.ranks->rank == 0 ? newest_step_below(step, save_dir, "", *step, err) : LM_OK;
    LM_TRY(readers.agree(readers.ranks, status, err));
    readers.broadcast(readers.ranks, step, sizeof *step, 0);
    return LM_OK;
}

lm_status lm_save_dir_find(lm_path *found, const char *save_dir, lm_checkpoint_part needs, lm_readers readers,
                           lm_error *err) {
    int64_t step = INT64_MAX;
    lm_damage unread = {0}; /* the newest checkpoint that may yet be whole */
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
    for (int64_t later = INT64_MAX; step_down(&later, save_dir, "") && later > step;) {
        lm_path path = lm_checkpoint_path(save_dir, later);
        if (lm_checkpoint_is_recognised(path.text)) LM_TRY(lm_move_aside(path.text, err));
    }
    return LM_OK;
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
    for (int64_t step = INT64_MAX; step_down(&step, save_dir, DRAFT);)
        lm_remove_tree(lm_checkpoint_draft_path(save_dir, step).text);
    for (int64_t step = INT64_MAX; step_down(&step, save_dir, DELETING);)
        finish_deleting(save_dir, step);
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

void lm_save_dir_keep_newest(const char *save_dir, int64_t step, int64_t count) {
    for (int64_t kept = 1; step_down(&step, save_dir, "");) {
        lm_error problem;
        if (!is_own_and_whole(lm_checkpoint_path(save_dir, step).text, step) || kept++ < count) continue;
        if (withdraw(save_dir, step, &problem) == LM_OK)
            finish_deleting(save_dir, step);
        else
            lm_log("warning: %s is not deleted yet: %s", name_of(step, "").text, problem.message);
    }
}
