#include "common/documents/source.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "common/base/files.h"
#include "common/documents/inflater.h"
#include "common/formats/file_hash.h"
#include "kernels/counts.h"

enum {
    WINDOW_BYTES = 1 << 19,
    /* ISA-L 2.30 loses track of a gzip header that arrives in parts, so this much is kept ahead. */
    HEADER_BYTES = 1 << 17,
    MAGIC_BYTES = 4,
    VERIFIED_BYTES = 1 << 30,
};

/* A member is gzip's member or zstd's frame. */
typedef struct {
    const char *name;
    bool (*starts_member)(lm_span bytes);
    lm_status (*start_member)(lm_source *source, lm_error *err);
    /* This consumes from source->unread, appends at most `max_bytes` bytes, and clears source->in_member at the
     * member's end. */
    lm_status (*decompress)(lm_source *source, lm_text *out, int64_t max_bytes, lm_error *err);
} compression;

struct lm_source {
    const char *name;
    int descriptor;
    int64_t position;
    XXH3_state_t *checksum;
    bool drained;                   /* The file has no more. */
    const compression *compression; /* It is NULL for a raw file. */
    lm_inflater *inflater;
    ZSTD_DStream *zstd;
    bool in_member;
    uint8_t *window;
    lm_span unread; /* It lies in `window`. */
};

static lm_status describe(const lm_source *source, const char *state, lm_error *err) {
    return lm_refuse(err, "%s: byte %" PRId64 ": the %s data is %s; download or copy the file again", source->name,
                     source->position - source->unread.bytes, source->compression->name, state);
}

static bool starts_gzip(lm_span bytes) {
    return bytes.bytes >= 2 && bytes.data[0] == 0x1f && bytes.data[1] == 0x8b;
}

static lm_status start_gzip(lm_source *source, lm_error *err) {
    if (!source->inflater) source->inflater = lm_inflater_new();
    if (!source->inflater) return lm_fail(err, "%s: the gzip library cannot start", source->name);
    lm_inflater_restart(source->inflater);
    return LM_OK;
}

static lm_status decompress_gzip(lm_source *source, lm_text *out, int64_t max_bytes, lm_error *err) {
    lm_inflate_result result = lm_inflate(source->inflater, out, max_bytes, &source->unread);
    if (result == LM_INFLATE_BAD_CHECKSUM) return describe(source, "damaged: bad CRC checksum", err);
    if (result == LM_INFLATE_BAD_DATA) return describe(source, "damaged", err);
    source->in_member = result == LM_INFLATE_MORE;
    return LM_OK;
}

static bool starts_zstd(lm_span bytes) {
    uint32_t magic = 0;
    if (bytes.bytes >= MAGIC_BYTES) memcpy(&magic, bytes.data, sizeof magic);
    return magic == ZSTD_MAGICNUMBER || (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
}

static lm_status start_zstd(lm_source *source, lm_error *err) {
    if (source->zstd) return LM_OK;
    source->zstd = ZSTD_createDStream();
    if (!source->zstd) return lm_fail(err, "%s: the zstd library cannot start", source->name);
    /* Large dumps are made with --long=31, which the library refuses unless asked. */
    ZSTD_DCtx_setParameter(source->zstd, ZSTD_d_windowLogMax, ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
    return LM_OK;
}

static lm_status decompress_zstd(lm_source *source, lm_text *out, int64_t max_bytes, lm_error *err) {
    ZSTD_inBuffer from = {source->unread.data, (size_t)source->unread.bytes};
    ZSTD_outBuffer to = {lm_text_reserve(out, max_bytes), (size_t)max_bytes};
    size_t result = ZSTD_decompressStream(source->zstd, &to, &from);
    source->unread = lm_span_part(source->unread, (int64_t)from.pos, source->unread.bytes);
    out->bytes += (int64_t)to.pos;
    source->in_member = result != 0;
    switch (ZSTD_getErrorCode(result)) {
    case ZSTD_error_no_error: return LM_OK;
    case ZSTD_error_checksum_wrong: return describe(source, "damaged: bad checksum", err);
    case ZSTD_error_dictionary_wrong:
        return lm_refuse(err, "%s: the zstd data needs its dictionary; pipe it in from zstd -dc -D", source->name);
    case ZSTD_error_memory_allocation:
        return lm_fail(err, "%s: no memory for zstd's window; allow the job 2 GiB more", source->name);
    default: return describe(source, "damaged", err);
    }
}

static const compression COMPRESSIONS[] = {
    {"gzip", starts_gzip, start_gzip, decompress_gzip},
    {"zstd", starts_zstd, start_zstd, decompress_zstd},
};

/* This fills `buffer`, which holds *bytes, up to `goal`. Waiting for all of it makes a pipe behave like a file. */
static lm_status read_file(lm_source *source, uint8_t *buffer, int64_t *bytes, int64_t goal, lm_error *err) {
    while (*bytes < goal && !source->drained) {
        ssize_t got = read(source->descriptor, buffer + *bytes, (size_t)(goal - *bytes));
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return lm_fail(err, "%s: byte %" PRId64 ": %s", source->name, source->position, strerror(errno));
        XXH3_64bits_update(source->checksum, buffer + *bytes, (size_t)got);
        source->drained = got == 0;
        source->position += got;
        *bytes += got;
    }
    return LM_OK;
}

static lm_status refill(lm_source *source, lm_error *err) {
    lm_span *unread = &source->unread;
    if (unread->bytes >= HEADER_BYTES || source->drained) return LM_OK;
    unread->data = memmove(source->window, unread->data, (size_t)unread->bytes);
    return read_file(source, source->window, &unread->bytes, WINDOW_BYTES, err);
}

const char *lm_source_name(const char *path) {
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

lm_status lm_source_open(lm_source **source, const char *path, lm_error *err) {
    int descriptor = strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    *source = NULL;
    if (descriptor < 0) return lm_read_failure(lm_source_name(path), errno, err);
    lm_source *made = *source = lm_alloc(1, sizeof *made);
    made->name = lm_source_name(path);
    made->descriptor = descriptor;
    made->checksum = lm_checksum_start();
    made->unread.data = made->window = lm_grow(NULL, &(int64_t){0}, WINDOW_BYTES, 1);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_SEQUENTIAL);
    LM_TRY(read_file(made, made->window, &made->unread.bytes, MAGIC_BYTES, err));
    for (int i = 0; i < LM_COUNT_OF(COMPRESSIONS); i++)
        if (COMPRESSIONS[i].starts_member(made->unread)) made->compression = &COMPRESSIONS[i];
    return LM_OK;
}

const char *lm_source_compression(const lm_source *source) {
    return source->compression ? source->compression->name : NULL;
}

void lm_source_close(lm_source *source) {
    if (!source) return;
    close(source->descriptor);
    XXH3_freeState(source->checksum);
    lm_inflater_free(source->inflater);
    ZSTD_freeDStream(source->zstd);
    free(source->window);
    free(source);
}

static lm_status end_at_cut(lm_source_state *state, lm_source *source, const char *how, lm_error *err) {
    *state = LM_SOURCE_CUT;
    (void)describe(source, how, err);
    while (!source->drained)
        LM_TRY(read_file(source, source->window, &(int64_t){0}, WINDOW_BYTES, err));
    return LM_OK;
}

/* Between members, this ends the stream, skips a zero of padding, or starts the next member. */
static lm_status seek_member(lm_source_state *state, lm_source *source, lm_error *err) {
    lm_span *unread = &source->unread;
    if (unread->bytes == 0) {
        *state = LM_SOURCE_ENDED;
    } else if (unread->data[0] == 0) {
        *unread = lm_span_part(*unread, 1, unread->bytes);
    } else if (source->compression->starts_member(*unread)) {
        source->in_member = true;
        return source->compression->start_member(source, err);
    } else {
        return end_at_cut(state, source,
                          lm_path_of("followed by something that is not %s", source->compression->name).text, err);
    }
    return LM_OK;
}

static lm_status decompress_some(lm_source_state *state, lm_source *source, lm_text *out, int64_t max_bytes,
                                 lm_error *err) {
    int64_t had_in = source->unread.bytes, had_out = out->bytes;
    LM_TRY(source->compression->decompress(source, out, max_bytes, err));
    bool stalled = source->in_member && source->unread.bytes == had_in && out->bytes == had_out;
    return stalled ? end_at_cut(state, source, "truncated", err) : LM_OK;
}

static lm_status read_raw(lm_source_state *state, lm_source *source, lm_text *out, int64_t goal, lm_error *err) {
    int64_t peeked = lm_min(source->unread.bytes, goal - out->bytes);
    lm_text_append(out, source->unread.data, peeked);
    source->unread = lm_span_part(source->unread, peeked, source->unread.bytes);
    LM_TRY(read_file(source, out->data, &out->bytes, goal, err));
    if (out->bytes < goal) *state = LM_SOURCE_ENDED;
    return LM_OK;
}

lm_status lm_source_read(lm_source_state *state, lm_source *source, lm_text *out, int64_t bytes, lm_error *err) {
    int64_t goal = out->bytes + bytes;
    *state = LM_SOURCE_GOES_ON;
    lm_text_reserve(out, bytes);
    if (!source->compression) return read_raw(state, source, out, goal, err);
    while (out->bytes < goal && *state == LM_SOURCE_GOES_ON) {
        LM_TRY(refill(source, err));
        LM_TRY(source->in_member ? decompress_some(state, source, out, goal - out->bytes, err)
                                 : seek_member(state, source, err));
    }
    return LM_OK;
}

int64_t lm_source_position(const lm_source *source) {
    return source->position;
}

uint64_t lm_source_checksum(const lm_source *source) {
    return XXH3_64bits_digest(source->checksum);
}

lm_status lm_source_verify(const char *path, lm_error *err) {
    lm_source *source;
    lm_text discarded = {0};
    lm_source_state state = LM_SOURCE_GOES_ON;
    lm_status status = lm_source_open(&source, path, err);
    bool is_compressed = source && source->compression;
    for (int64_t done = 0; !status && is_compressed && state == LM_SOURCE_GOES_ON && done < VERIFIED_BYTES;
         done += WINDOW_BYTES) {
        discarded.bytes = 0;
        status = lm_source_read(&state, source, &discarded, WINDOW_BYTES, err);
    }
    lm_source_close(source);
    free(discarded.data);
    return !status && state == LM_SOURCE_CUT ? LM_BAD_INPUT : status;
}
