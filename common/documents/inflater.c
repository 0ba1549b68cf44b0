#include "common/documents/inflater.h"

#include <stdlib.h>

#ifdef LM_HAVE_ISAL
#include <isa-l/igzip_lib.h>

struct lm_inflater {
    struct inflate_state stream;
};

lm_inflater *lm_inflater_new(void) {
    return lm_alloc(1, sizeof(lm_inflater));
}

void lm_inflater_free(lm_inflater *inflater) {
    free(inflater);
}

void lm_inflater_restart(lm_inflater *inflater) {
    isal_inflate_init(&inflater->stream);
    inflater->stream.crc_flag = ISAL_GZIP;
}

static lm_inflate_result advance(lm_inflater *inflater) {
    int code = isal_inflate(&inflater->stream);
    if (code < 0) return code == ISAL_INCORRECT_CHECKSUM ? LM_INFLATE_BAD_CHECKSUM : LM_INFLATE_BAD_DATA;
    return inflater->stream.block_state == ISAL_BLOCK_FINISH ? LM_INFLATE_MEMBER_ENDED : LM_INFLATE_MORE;
}

#else
#include <zlib.h>

enum { GZIP_WRAPPER = 16 }; /* It is added to the window's bits. */

struct lm_inflater {
    z_stream stream;
};

lm_inflater *lm_inflater_new(void) {
    lm_inflater *inflater = lm_alloc(1, sizeof *inflater);
    if (inflateInit2(&inflater->stream, MAX_WBITS + GZIP_WRAPPER) == Z_OK) return inflater;
    free(inflater);
    return NULL;
}

void lm_inflater_free(lm_inflater *inflater) {
    if (inflater) inflateEnd(&inflater->stream);
    free(inflater);
}

void lm_inflater_restart(lm_inflater *inflater) {
    inflateReset(&inflater->stream);
}

static lm_inflate_result advance(lm_inflater *inflater) {
    int code = inflate(&inflater->stream, Z_NO_FLUSH);
    if (code == Z_STREAM_END) return LM_INFLATE_MEMBER_ENDED;
    if (code == Z_OK || code == Z_BUF_ERROR) return LM_INFLATE_MORE;
    const char *message = inflater->stream.msg; /* It may be "incorrect data check" or "incorrect length check". */
    return message && strstr(message, " check") ? LM_INFLATE_BAD_CHECKSUM : LM_INFLATE_BAD_DATA;
}
#endif

/* The two libraries' streams name these four fields alike. */
lm_inflate_result lm_inflate(lm_inflater *inflater, lm_text *out, int64_t max_bytes, lm_span *in) {
    inflater->stream.next_in = (uint8_t *)in->data;
    inflater->stream.avail_in = (uint32_t)in->bytes;
    inflater->stream.next_out = lm_text_reserve(out, max_bytes);
    inflater->stream.avail_out = (uint32_t)max_bytes;
    lm_inflate_result result = advance(inflater);
    *in = (lm_span){inflater->stream.next_in, inflater->stream.avail_in};
    out->bytes += max_bytes - inflater->stream.avail_out;
    return result;
}
