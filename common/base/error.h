/* Libraries return errors; only main exits. A status is also the program's exit status. */
#pragma once

typedef enum {
    LM_OK = 0,
    LM_FAILED = 1,    /* The machine or the run is at fault: a full disk, or a loss that is not finite. */
    LM_BAD_INPUT = 2, /* The command line or an input file is at fault. */
    LM_STOPPED = 75,  /* The run stopped early with a checkpoint. */
} lm_status;

typedef struct {
    char message[2048]; /* It is one line: "file: location: cause; remedy". */
} lm_error;

#define LM_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define LM_CHECKED __attribute__((warn_unused_result))

/* The arguments may include err->message itself, to add a location or a remedy to an earlier message. */
void lm_error_set(lm_error *err, const char *format, ...) LM_PRINTF(2);

/* These are macros, so that static analysis sees which status comes back. */
#define lm_fail(err, ...) (lm_error_set(err, __VA_ARGS__), LM_FAILED)
#define lm_refuse(err, ...) (lm_error_set(err, __VA_ARGS__), LM_BAD_INPUT)

#define LM_TRY(call)                                                                                                   \
    do {                                                                                                               \
        lm_status tried_ = (call);                                                                                     \
        if (tried_ != LM_OK) return tried_;                                                                            \
    } while (0)

/* This prints the message of a failure, and returns the status for main to return. */
int lm_report(lm_status status, const lm_error *err);
