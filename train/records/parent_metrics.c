#include "train/records/parent_metrics.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/formats/run_history.h"

typedef struct {
    lm_output file;
    lm_status write_status;
} copy;

static lm_status copy_line(void *context, json_t *line, int64_t step, bool is_inherited, lm_error *err) {
    (void)step, (void)is_inherited;
    copy *c = context;
    char *text = lm_json_text(line, 0), *whole = lm_format("%s\n", text);
    c->write_status = lm_output_append(&c->file, whole, (int64_t)strlen(whole), err);
    free(whole);
    free(text);
    return c->write_status;
}

static lm_status fill(copy *c, const char *checkpoint, lm_error *err) {
    lm_status status = lm_history_read_to_checkpoint((lm_history_reader){copy_line, c}, checkpoint, err);
    LM_TRY(c->write_status);
    if (!status && c->file.bytes > 0) return lm_output_publish(&c->file, err);
    lm_log("%s: its run's metrics are not beside it or cannot be read, so this run's curves will begin at its step",
           checkpoint);
    return LM_OK;
}

lm_status lm_parent_metrics_save(const char *save_dir, const char *checkpoint, lm_error *err) {
    lm_path path = lm_path_join(save_dir, LM_PARENT_METRICS_FILE);
    lm_remove_temporaries(path.text);
    /* An earlier job that saved no checkpoint may have continued another run. */
    if (lm_path_exists(path.text)) LM_TRY(lm_move_aside(path.text, err));
    if (!checkpoint) return LM_OK;
    copy c = {0};
    lm_status status = lm_output_open(&c.file, path.text, err);
    if (!status) status = fill(&c, checkpoint, err);
    lm_output_close(&c.file);
    return status;
}
