#include "train/records/viewing.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "train/records/events.h"

/* One word to a shell. The caller frees it. */
static char *quoted(const char *text) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";
    if (text[0] && text[strspn(text, plain)] == '\0') return lm_format("%s", text);
    char *word = lm_alloc(4 * (int64_t)strlen(text) + 3, 1), *end = stpcpy(word, "'");
    for (const char *c = text; *c; c++)
        end = stpcpy(end, *c == '\'' ? "'\\''" : (char[]){*c, '\0'});
    *end = '\'';
    return word;
}

void lm_log_how_to_view(const char *save_dir, const char *project, bool has_labels) {
    lm_path events = lm_path_join(save_dir, LM_EVENTS_FOLDER);
    char *folder = quoted(lm_path_of("%s%s", save_dir[0] == '-' ? "./" : "", events.text).text);
    char *name = quoted(project ? project : "");
    lm_log("to watch the run, give its save_dir to tensorboard --logdir");
    if (has_labels)
        lm_log("nothing is sent to wandb; to upload the run, with wandb 0.29 or older: wandb sync "
               "--sync-tensorboard%s%s %s",
               project ? " --project " : "", project ? name : "", folder);
    free(name);
    free(folder);
}
