/* usage: inflation_speed FILE.gz
 * Reads and inflates a file with lm-tokenize's library, and throws the text away: the limit of one thread's speed. */
#include <stdio.h>
#include <stdlib.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "common/documents/inflater.h"

enum { PIECE_BYTES = 256 << 10 };

#ifdef LM_HAVE_ISAL
static const char LIBRARY[] = "ISA-L";
#else
static const char LIBRARY[] = "zlib";
#endif

static lm_status inflate_file(const lm_input *in, lm_inflater *inflater, lm_text *text, lm_error *err) {
    static uint8_t piece[PIECE_BYTES];
    lm_inflater_restart(inflater);
    for (int64_t offset = 0; offset < in->bytes; offset += PIECE_BYTES) {
        lm_span left = {piece, in->bytes - offset < PIECE_BYTES ? in->bytes - offset : PIECE_BYTES};
        LM_TRY(lm_input_read(in, piece, offset, left.bytes, err));
        while (left.bytes > 0) {
            text->bytes = 0;
            lm_inflate_result result = lm_inflate(inflater, text, PIECE_BYTES, &left);
            if (result == LM_INFLATE_MEMBER_ENDED)
                lm_inflater_restart(inflater);
            else if (result != LM_INFLATE_MORE)
                return lm_refuse(err, "%s: is no sound gzip file", in->path);
        }
    }
    return LM_OK;
}

int main(int argc, char **argv) {
    lm_error err;
    lm_log_start("inflation_speed", false);
    if (argc != 2) return lm_report(lm_refuse(&err, "takes one gzip file"), &err);
    lm_input in = {0};
    lm_text text = {0};
    lm_inflater *inflater = lm_inflater_new();
    double start = lm_now();
    lm_status status = inflater ? lm_input_open(&in, argv[1], &err) : lm_fail(&err, "%s cannot start", LIBRARY);
    if (!status) status = inflate_file(&in, inflater, &text, &err);
    if (!status) printf("{\"library\": \"%s\", \"seconds\": %.6f}\n", LIBRARY, lm_now() - start);
    lm_inflater_free(inflater);
    lm_input_close(&in);
    free(text.data);
    return lm_report(status, &err);
}
