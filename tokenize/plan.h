/* The plan says which of this process's inputs becomes which token file. It is checked before any work starts. */
#pragma once

#include "common/base/error.h"
#include "common/documents/findings.h"
#include "common/documents/inputs.h"
#include "common/text/tokenizer.h"

/* A partition has the files that this process tokenizes, among the ranks of a launcher and the tasks of a SLURM job
 * array. The processes do not communicate, so any MPI's launcher serves, and so does srun without one. File i is this
 * process's if i mod count is index. With fewer files than processes, those left over share in the Parquet and Arrow
 * files: process p works on file p mod files. */
typedef struct {
    int64_t index, count;
    bool is_first_rank; /* This rank shows progress in the job's log. */
} lm_partition;

/* This finds the partition from the environment. Dividing inputs that no other process has would lose the rest, so
 * without the user's word that they are common, only ranks that have their command line from the launcher divide
 * them. */
LM_CHECKED lm_status lm_partition_find(lm_partition *partition, bool has_common_inputs, int64_t files, lm_error *err);

typedef struct {
    int64_t files, documents, text_bytes, tokens;
    lm_flaws flaws;
} lm_text_counts;

void lm_text_counts_add(lm_text_counts *sum, const lm_text_counts *part);

typedef struct lm_planned_file {
    const lm_listed_input *input;
    char *bin;
    /* It is LM_FORM_AUTO for a pipe until it is read, and for a file of an unreadable kind. */
    lm_input_form form;
    bool is_finished;      /* An earlier run has finished it. */
    bool replaces;         /* It replaces an earlier run's output. */
    lm_text_counts counts; /* These describe the output, once there is one. */

    int64_t groups;        /* A table that is a plain file has this many row groups, and any other input 0. */
    int64_t share, shares; /* This many processes divide the row groups. Share 0 reports on the file as a whole. */
    /* These serve parts.h, which plans each file anew, as itself or as its parts. */
    bool is_divided, awaits_others;
    struct lm_planned_file *whole;
    int64_t first_group, end_group; /* A part has these row groups. */
} lm_planned_file;

typedef struct {
    const char *folder;
    lm_planned_file *files;
    int64_t count;
} lm_tokenize_plan;

/* This refuses a file that is named twice, and an output that would overwrite an input or a .h5 that is no token index.
 * The inputs must outlive the plan, which the caller frees in any case. */
LM_CHECKED lm_status lm_tokenize_plan_make(lm_tokenize_plan *plan, const lm_inputs *inputs, lm_partition partition,
                                           const char *folder, const char *stdin_name, lm_error *err);

/* Once the row groups are counted, this leaves out the files that have too few to give this process a share. */
void lm_tokenize_plan_limit_shares(lm_tokenize_plan *plan);

void lm_tokenize_plan_free(lm_tokenize_plan *plan);

/* This is all that the threads need to know of a run. */
typedef struct {
    lm_tokenize_plan *plan;
    const lm_reading *reading;
    const lm_tokenizer_files *files;
    lm_tokenizer *tokenizer;
    lm_special_spellings specials;
    int token_bytes;
    int threads;
    bool overwrites; /* Even the output of another input is replaced. */
    bool shows_progress;
} lm_tokenize_work;
