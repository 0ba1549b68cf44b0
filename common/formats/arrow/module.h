/* This is the C interface of lib/lmsuite-arrow.so, which reads Parquet and Arrow files with Apache Arrow's C++ library.
 * Only common/formats/table.c loads it, and table.h states what the functions do. No exception leaves them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

typedef enum { LM_NOT_A_TABLE, LM_PARQUET, LM_ARROW_FILE, LM_ARROW_STREAM } lm_table_format;

typedef enum {
    LM_ROWS_OF_TEXT, /* A row is one column's string, which need not be valid UTF-8. */
    LM_ROWS_OF_IDS,  /* A row is one column's list of integers of any width, or of booleans. */
    LM_ROWS_AS_JSON, /* A row is all columns that are not null, as a JSON object. Other types than JSON's are null. */
} lm_row_kind;

/* The strings must outlive the table. */
typedef struct {
    const char *path;
    lm_row_kind kind;
    const char *column; /* This top-level column is read. Of several with the name, the last counts. */
    const char *remedy; /* This ends the message about a column that is missing or has another type. */
    bool is_optional;   /* A missing column is no refusal, and leaves the table closed. */
    bool allows_cut;    /* A stream that is cut short opens, and gives its whole record batches. */
    /* An Arrow stream may come from this function, and `path` then only names it. The function gives fewer bytes than
     * were asked for only at the end. */
    int64_t (*read)(void *context, void *out, int64_t bytes);
    void *context;
} lm_table_request;

/* The pointers hold until the next call. */
typedef struct {
    bool is_end;    /* There was no further row. */
    bool is_cut;    /* The refusal is of a stream that stops early, and the rows before it are sound. */
    bool is_null;   /* The value is null, or is a list that holds a null. */
    int64_t number; /* Rows count from 1 in the whole file, as lines do. */
    int64_t count;  /* The row has this many bytes of text or JSON, or this many ids. */
    const uint8_t *text;
    const int64_t *ids; /* A uint64 above INT64_MAX is negative here. */
    double groups_read; /* This counts the row groups from the file's start, with a fraction for the current one. */
} lm_table_row;

typedef struct lm_arrow_reader lm_arrow_reader;

enum { LM_ARROW_MODULE_VERSION = 1 };
#define LM_ARROW_MODULE_SYMBOL "lm_arrow_module_table"

typedef struct {
    int version;
    lm_status (*open)(lm_arrow_reader **reader, int64_t *groups, lm_table_format format,
                      const lm_table_request *request, lm_error *err);
    void (*select)(lm_arrow_reader *reader, int64_t first_group, int64_t end_group);
    lm_status (*next)(lm_table_row *row, lm_arrow_reader *reader, lm_error *err);
    void (*close)(lm_arrow_reader *reader);
} lm_arrow_module;
