/* A loading puts a model on a device, for any of lm-eval's subcommands. The calls come in this order:
 *
 *     lm_loading_plan;  lm_model_plan_activations;  lm_loading_commit;  ...;  lm_loading_close
 *
 * Another model may follow on the same device, after lm_loading_unload. */
#pragma once

#include "common/base/command.h"
#include "common/model/loading/init.h"
#include "common/runtime/watchdog.h"
#include "common/text/tokenizer.h"

/* A loading starts zeroed. It must not move once it has been planned. */
typedef struct {
    lm_device_options device_options;
    lm_watchdog_options watchdog;
    lm_device device;
    bool has_device;
    bool device_is_faulty; /* It has failed the start-up check, so no other model may run on it. */
    /* Generation decodes over a KV cache. It reads the weights for each token, so those stored in 16 bits stay so,
     * where fp32 arithmetic can take them. */
    bool generates;

    lm_model_source source;
    lm_plan plan;
    lm_model model;

    /* lm_loading_open_tokenizer sets these two. */
    lm_tokenizer *tokenizer;
    lm_tokenizer_files tokenizer_files;
} lm_loading;

/* This adds the options of the device and of the watchdog. */
void lm_loading_add_options(lm_command *command, lm_loading *loading);

/* This collective opens the device, and returns the same status on all ranks. A second call does nothing. */
LM_CHECKED lm_status lm_loading_open_device(lm_loading *loading, const lm_comm *comm, lm_error *err);

/* This collective, with one status on all ranks, finds and opens the model that `checkpoint` names, opens the device,
 * and plans the weights. */
LM_CHECKED lm_status lm_loading_plan(lm_loading *loading, const char *checkpoint, const lm_comm *comm, lm_error *err);

/* This opens the tokenizer at `path`, or if that is NULL, the planned model's own. It outlasts lm_loading_unload. */
LM_CHECKED lm_status lm_loading_open_tokenizer(lm_loading *loading, const char *path, const char *eos_token,
                                               lm_error *err);

/* This collective, with one status on all ranks, checks the kernels that the model uses on sequences of up to
 * max_seqlen positions, allocates all that was planned, and reads the weights. */
LM_CHECKED lm_status lm_loading_commit(lm_loading *loading, int64_t max_seqlen, lm_error *err);

void lm_loading_unload(lm_loading *loading);
void lm_loading_close(lm_loading *loading);

/* This collective broadcasts an input that only the first rank has read, since it may be a pipe. The first rank gets
 * its own `items` back, and every other a new copy. All ranks give the same count. */
void *lm_broadcast_array(const lm_comm *comm, void *items, int64_t count, size_t item_bytes);
