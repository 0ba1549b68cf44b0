#include "common/documents/reading.h"

static const char *const FORMS[] = {"auto", "jsonl", "json", "text", NULL};
static const char *const SPLITS[] = {"line", "paragraph", "file", NULL};

const lm_option lm_reading_options[] = {
    {LM_OPTION(lm_reading, format, LM_OPT_CHOICE), "auto", "JSON Lines, a JSON array or plain text", .choices = FORMS},
    {LM_OPTION(lm_reading, text_field, LM_OPT_TEXT), "text", "the key of a JSON record that holds the document", "KEY"},
    {LM_OPTION(lm_reading, split, LM_OPT_CHOICE), "line", "what a document is in plain text", .choices = SPLITS},
    {LM_OPTION(lm_reading, separator, LM_OPT_TEXT), NULL,
     "in plain text, a line that holds just this ends a document; overrules --split"},
    {LM_OPTION(lm_reading, skip_bad, LM_OPT_SWITCH), NULL,
     "skip and count broken records and unreadable files, and keep what comes before a cut"},
    {LM_OPTION(lm_reading, strict, LM_OPT_SWITCH), NULL,
     "invalid UTF-8 or a lone surrogate breaks its record, and does not become U+FFFD"},
    {0},
};
