#include "common/documents/findings.h"

#include <inttypes.h>

#include "common/base/log.h"

void lm_flaws_add(lm_flaws *sum, const lm_flaws *part) {
    sum->replaced += part->replaced;
    sum->skipped_records += part->skipped_records;
    sum->skipped_bytes += part->skipped_bytes;
    sum->cut_files += part->cut_files;
    sum->dropped_files += part->dropped_files;
}

void lm_findings_add(lm_findings *sum, const lm_findings *part) {
    if (sum->flaws.skipped_records == 0 && part->flaws.skipped_records > 0) sum->first_skip = part->first_skip;
    sum->documents += part->documents;
    lm_flaws_add(&sum->flaws, &part->flaws);
    lm_encoding_counts_add(&sum->encoding, &part->encoding);
}

void lm_findings_log(const lm_findings *found, const lm_error *cut) {
    int64_t skipped = found->flaws.skipped_records;
    if (skipped > 0)
        lm_log("skipped %" PRId64 " bad record%s, first: %s", skipped, skipped == 1 ? "" : "s",
               found->first_skip.message);
    if (cut) lm_log("kept the %" PRId64 " documents before a cut: %s", found->documents, cut->message);
}

lm_status lm_drop_input(lm_flaws *flaws, lm_status refusal, const lm_reading *reading, const lm_error *err) {
    if (refusal != LM_BAD_INPUT || !reading->skip_bad) return refusal;
    lm_log("skipped a file: %s", err->message);
    flaws->dropped_files++;
    return LM_OK;
}

void lm_flaws_log(const lm_flaws *flaws) {
    if (flaws->replaced > 0)
        lm_log("invalid UTF-8 sequences and lone surrogates replaced by U+FFFD: %" PRId64, flaws->replaced);
    if (flaws->skipped_records > 0)
        lm_log("bad records skipped: %" PRId64 " (%s)", flaws->skipped_records,
               lm_bytes_text((double)flaws->skipped_bytes).text);
    if (flaws->cut_files > 0) lm_log("files cut short: %" PRId64, flaws->cut_files);
    if (flaws->dropped_files > 0) lm_log("files skipped: %" PRId64, flaws->dropped_files);
}
