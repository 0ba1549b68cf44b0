/* A table is a Parquet file, an Arrow IPC file or an Arrow IPC stream, which is read a row at a time. Apache Arrow's
 * library decodes it, in a module that is loaded when the first table is opened. One thread at a time may use a table.
 *
 * Memory does not grow with the file. It holds a page of a Parquet column, or the column of one record batch if that is
 * compressed or comes from a pipe. */
#pragma once

#include "common/base/buffers.h"
#include "common/base/paths.h"
#include "common/formats/arrow/module.h"

/* These two go by the first 8 bytes, and need no module. Only a regular file that can be read is a table. */
lm_table_format lm_table_format_of(lm_span head);
lm_table_format lm_table_format_of_file(const char *path);

/* This returns "Parquet" or "Arrow". */
const char *lm_table_format_name(lm_table_format format);

/* A zeroed table is closed. */
typedef struct {
    lm_arrow_reader *reader;
    int64_t groups; /* It has this many row groups or record batches. It is 0 for a stream from request->read. */
} lm_table;

/* This refuses a file that is no table or is truncated, and a column that is missing or has another type. It
 * fails if the module cannot be loaded, with the remedy. The caller closes the table in any case. */
LM_CHECKED lm_status lm_table_open(lm_table *table, const lm_table_request *request, lm_error *err);

/* Before the first row, this limits the reading to the groups from `first` up to, and without, `end`. */
void lm_table_select(lm_table *table, int64_t first, int64_t end);

/* The caller repeats this until row->is_end or a refusal, and decides what becomes of a null. */
LM_CHECKED lm_status lm_table_next(lm_table_row *row, lm_table *table, lm_error *err);

void lm_table_close(lm_table *table);

/* This recognises a folder that Hugging Face's save_to_disk wrote, for a Dataset or a DatasetDict. */
bool lm_is_saved_dataset(const char *folder);

/* This appends the paths of such a folder's Arrow files, in the order of its state.json. A DatasetDict with one split
 * stands for that split, and one with several is refused with their names. The caller frees the list in any case. */
LM_CHECKED lm_status lm_saved_dataset_files(lm_path_list *paths, const char *folder, lm_error *err);
