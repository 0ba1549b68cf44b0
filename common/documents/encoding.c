#include "common/documents/encoding.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/text/unicode/utf8.h"

enum {
    MIN_SEQUENCES = 16,
    BYTES_PER_STRAY = 200,  /* French or German in Latin-1 has a broken sequence in every 30 to 70 bytes. */
    MIN_AFFECTED_PART = 20, /* A good corpus may have foreign documents in under a twentieth of its text. */
    REPLACEMENT_GROWTH = 2, /* U+FFFD has three bytes, and mostly stands for one. */
};

void lm_encoding_count(lm_encoding_counts *counts, const lm_record *record, const uint8_t *start, int64_t line) {
    int64_t text_bytes = record->text.bytes - REPLACEMENT_GROWTH * record->replaced;
    counts->text_bytes += text_bytes;
    if (record->foreign == 0) return;
    if (counts->foreign_sequences == 0) {
        counts->first_line = line;
        for (const uint8_t *at = start; at && at < record->first_repair; at++)
            counts->first_line += *at == '\n';
        counts->first_is_surrogate = *record->first_repair == '\\';
    }
    counts->foreign_sequences += record->foreign;
    counts->affected_bytes += text_bytes;
}

void lm_encoding_counts_add(lm_encoding_counts *sum, const lm_encoding_counts *part) {
    if (sum->foreign_sequences == 0) {
        sum->first_line = part->first_line;
        sum->first_is_surrogate = part->first_is_surrogate;
    }
    sum->text_bytes += part->text_bytes;
    sum->foreign_sequences += part->foreign_sequences;
    sum->affected_bytes += part->affected_bytes;
}

static bool exceeds_strays(int64_t sequences, int64_t text_bytes) {
    return sequences >= MIN_SEQUENCES && sequences > text_bytes / BYTES_PER_STRAY;
}

bool lm_is_misencoded(const lm_encoding_counts *counts) {
    return exceeds_strays(counts->foreign_sequences, counts->text_bytes) &&
           counts->affected_bytes >= counts->text_bytes / MIN_AFFECTED_PART;
}

bool lm_may_be_misencoded(int64_t replaced, int64_t repaired_bytes) {
    return exceeds_strays(replaced, repaired_bytes - REPLACEMENT_GROWTH * replaced);
}

lm_path lm_iconv_advice(const char *path, const char *compression) {
    static const char iconv[] = "iconv -f ENCODING -t UTF-8";
    lm_path file = lm_shell_path(path), command;
    if (strcmp(path, "-") == 0)
        command = compression ? lm_path_of("%s -dc | %s", compression, iconv) : lm_path_of("%s", iconv);
    else if (compression)
        command = lm_path_of("%s -dc < %s | %s > NEW_FILE", compression, file.text, iconv);
    else
        command = lm_path_of("%s %s > NEW_FILE", iconv, file.text);
    return lm_path_of("name its encoding (iconv -l lists them) and convert it: %s", command.text);
}

lm_status lm_check_encoding(const lm_encoding_counts *counts, const char *name, const char *line_word,
                            const char *iconv_advice, lm_error *err) {
    if (!lm_is_misencoded(counts)) return LM_OK;
    /* Converting a file whose larger part is UTF-8 would damage that part. */
    bool is_mostly_sound = counts->affected_bytes < counts->text_bytes / 2;
    return lm_refuse(err, "%s: %s %" PRId64 ": the text is not UTF-8, with %" PRId64 " %s in %s; %s%s", name, line_word,
                     counts->first_line, counts->foreign_sequences,
                     counts->first_is_surrogate ? "lone surrogates" : "invalid byte sequences",
                     lm_bytes_text((double)counts->text_bytes).text,
                     is_mostly_sound ? "drop the documents that have them with --strict --skip_bad, or " : "",
                     counts->first_is_surrogate ? "convert the file's source to UTF-8 with iconv, and write it again"
                                                : iconv_advice);
}

bool lm_has_foreign_backslash(lm_span json) {
    bool is_broken = false, has_backslash = false;
    for (int64_t at = 0, length; at < json.bytes; at += llabs(length)) {
        length = lm_utf8_check(json.data + at, json.data + json.bytes);
        is_broken |= length < 0;
        has_backslash |= json.data[at] == '\\' && at > 0 && json.data[at - 1] >= 0x80;
    }
    return is_broken && has_backslash;
}
