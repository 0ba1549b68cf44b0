#include "common/base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"

static bool blames_file_system(int code) {
    return code == EIO || code == ESTALE || code == ETIMEDOUT || code == ESHUTDOWN || code == ENOTCONN;
}

bool lm_input_may_exist(const char *path) {
    return lm_path_exists(path) || blames_file_system(errno);
}

lm_status lm_check_file_system(const char *path, int code, lm_error *err) {
    return blames_file_system(code) ? lm_fail(err, "%s: cannot read: %s; try again", path, strerror(code)) : LM_OK;
}

lm_status lm_read_failure(const char *path, int code, lm_error *err) {
    LM_TRY(lm_check_file_system(path, code, err));
    return lm_refuse(err, "%s: %s; check the path%s", path, strerror(code), code == EACCES ? "'s permissions" : "");
}

lm_status lm_input_open(lm_input *in, const char *path, lm_error *err) {
    *in = (lm_input){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A named pipe must not hang the open. */
    if (descriptor < 0) return lm_read_failure(path, errno, err);
    struct stat info = {0};
    int code = fstat(descriptor, &info) == 0 ? 0 : errno;
    if (code || !S_ISREG(info.st_mode)) {
        close(descriptor);
        if (code) return lm_read_failure(path, code, err);
        return lm_refuse(err, "%s: is %s; name a file", path, S_ISDIR(info.st_mode) ? "a folder" : "a pipe or device");
    }
    *in = (lm_input){.path = lm_format("%s", path), .descriptor = descriptor, .bytes = info.st_size};
    return LM_OK;
}

lm_status lm_input_read(const lm_input *in, void *out, int64_t offset, int64_t bytes, lm_error *err) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t got = pread(in->descriptor, (char *)out + done, (size_t)(bytes - done), offset + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return lm_fail(err, "%s: byte %" PRId64 ": %s", in->path, offset + done, strerror(errno));
        if (got == 0)
            return lm_refuse(err, "%s: byte %" PRId64 ": the file ends early; copy or make it again", in->path,
                             offset + done);
        done += got;
    }
    return LM_OK;
}

bool lm_file_starts_with(const char *path, const void *start, int64_t bytes) {
    lm_input in;
    lm_error unused;
    char *found = lm_alloc(bytes, 1);
    bool matches = !lm_input_open(&in, path, &unused) && !lm_input_read(&in, found, 0, bytes, &unused) &&
                   memcmp(found, start, (size_t)bytes) == 0;
    lm_input_close(&in);
    free(found);
    return matches;
}

void lm_input_close(lm_input *in) {
    if (in->path) close(in->descriptor);
    free(in->path);
    *in = (lm_input){0};
}

static lm_status read_to_end(char **text, int64_t *bytes, FILE *file, const char *path, int64_t max_bytes,
                             lm_error *err) {
    enum { PIECE = 1 << 16 };
    int64_t capacity = 0;
    bool too_large = lm_file_bytes(path) > max_bytes;
    while (!too_large) {
        *text = lm_grow(*text, &capacity, *bytes + PIECE + 1, 1);
        *bytes += (int64_t)fread(*text + *bytes, 1, PIECE, file);
        (*text)[*bytes] = '\0';
        if (ferror(file)) return lm_read_failure(path, errno, err);
        too_large = *bytes > max_bytes;
        if (!too_large && feof(file)) return LM_OK;
    }
    return lm_refuse(err, "%s: larger than the limit of %s for this kind of file; check the path", path,
                     lm_bytes_text((double)max_bytes).text);
}

static lm_status convert_utf16(char **text, int64_t *bytes, const char *path, lm_error *err) {
    size_t in_left = (size_t)*bytes, out_left = 2 * in_left;
    char *converted = lm_alloc((int64_t)out_left + 1, 1), *in = *text, *out = converted;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool opened = (intptr_t)converter != -1;
    bool whole = opened && iconv(converter, &in, &in_left, &out, &out_left) != (size_t)-1;
    if (opened) iconv_close(converter);
    free(*text);
    *text = converted;
    *bytes = out - converted;
    return whole ? LM_OK : lm_refuse(err, "%s: broken UTF-16; save it as UTF-8", path);
}

static lm_status drop_byte_order_mark(char **text, int64_t *bytes, const char *path, lm_error *err) {
    if (strncmp(*text, "\xff\xfe", 2) == 0 || strncmp(*text, "\xfe\xff", 2) == 0)
        return convert_utf16(text, bytes, path, err);
    if (strncmp(*text, "\xef\xbb\xbf", 3) == 0) {
        *bytes -= 3;
        memmove(*text, *text + 3, (size_t)*bytes + 1);
    }
    return LM_OK;
}

lm_status lm_read_text(char **text, int64_t *bytes, const char *path, int64_t max_bytes, lm_error *err) {
    *text = NULL;
    *bytes = 0;
    FILE *file = path ? fopen(path, "rbe") : stdin;
    if (!file) return lm_read_failure(path, errno, err);
    if (!path) path = "standard input";
    lm_status status = read_to_end(text, bytes, file, path, max_bytes, err);
    if (file != stdin) fclose(file);
    if (!status) status = drop_byte_order_mark(text, bytes, path, err);
    if (status) {
        free(*text);
        *text = NULL;
    }
    return status;
}
