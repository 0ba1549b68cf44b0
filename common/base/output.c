#include "common/base/output.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"

static const char TEMPORARY[] = ".partial-";

lm_status lm_write_failure(const char *path, lm_error *err) {
    int code = errno;
    const char *cause = strerror(code);
    if (code == ENOSPC || code == EDQUOT || code == EFBIG)
        return lm_fail(err, "%s: cannot write: %s; free some space or choose another place", path, cause);
    bool bad_path = code == EACCES || code == EROFS || code == ENOENT || code == ENOTDIR || code == EISDIR ||
                    code == EEXIST || code == ENOTEMPTY || code == ENAMETOOLONG || code == EPERM;
    if (bad_path) return lm_refuse(err, "%s: cannot write: %s; choose another place", path, cause);
    return lm_fail(err, "%s: cannot write: %s", path, cause);
}

lm_status lm_make_folders(const char *path, lm_error *err) {
    lm_path prefix = lm_path_of("%s/", path);
    for (char *slash = strchr(prefix.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!lm_is_folder(prefix.text) && mkdir(prefix.text, 0777) != 0 && errno != EEXIST)
            return lm_write_failure(path, err);
        *slash = '/';
    }
    if (!lm_is_folder(path)) return lm_refuse(err, "%s: is not a folder; choose another place", path);
    return LM_OK;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *position) {
    (void)info, (void)kind, (void)position;
    remove(path);
    return 0;
}

void lm_remove_tree(const char *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

void lm_remove_numbered(const char *prefix) {
    lm_path folder = lm_path_folder(prefix), stem = lm_path_name(prefix);
    size_t length = strlen(stem.text);
    lm_path_list names;
    lm_list_folder(&names, folder.text, NULL);
    for (int64_t i = 0; i < names.count; i++) {
        const char *number = strncmp(names.items[i], stem.text, length) == 0 ? names.items[i] + length : "";
        if (*number && number[strspn(number, "0123456789")] == '\0')
            lm_remove_tree(lm_path_join(folder.text, names.items[i]).text);
    }
    lm_path_list_free(&names);
}

void lm_remove_temporaries(const char *path) {
    lm_remove_numbered(lm_path_of("%s%s", path, TEMPORARY).text);
}

lm_path lm_temporary_path(const char *path) {
    int length = (int)strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    return lm_path_of("%.*s%s%d", length, path, TEMPORARY, (int)getpid());
}

lm_status lm_sync_path(const char *path, lm_error *err) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return lm_write_failure(path, err);
    /* Some network file systems cannot sync a folder, and give EINVAL. */
    lm_status status = fsync(descriptor) == 0 || errno == EINVAL ? LM_OK : lm_write_failure(path, err);
    close(descriptor);
    return status;
}

lm_status lm_publish(const char *temporary, const char *path, lm_error *err) {
    LM_TRY(lm_sync_path(temporary, err));
    if (rename(temporary, path) != 0) return lm_write_failure(path, err);
    return lm_sync_path(lm_path_folder(path).text, err);
}

lm_status lm_move_aside(const char *path, lm_error *err) {
    lm_path aside = lm_path_of("%s.replaced", path);
    for (int copy = 2; lm_path_exists(aside.text); copy++)
        aside = lm_path_of("%s.replaced-%d", path, copy);
    if (rename(path, aside.text) != 0) return lm_write_failure(path, err);
    lm_log("moved the earlier %s to %s", path, aside.text);
    return LM_OK;
}

lm_status lm_output_open(lm_output *out, const char *path, lm_error *err) {
    *out = (lm_output){0};
    lm_path temporary = lm_temporary_path(path);
    int descriptor = open(temporary.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (descriptor < 0) return lm_write_failure(path, err);
    out->path = lm_format("%s", path);
    out->temporary = lm_format("%s", temporary.text);
    out->descriptor = descriptor;
    return LM_OK;
}

lm_status lm_output_write_at(lm_output *out, int64_t offset, const void *data, int64_t bytes, lm_error *err) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t written = pwrite(out->descriptor, (const char *)data + done, (size_t)(bytes - done), offset + done);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return lm_write_failure(out->path, err);
        done += written;
    }
    if (offset + bytes > out->bytes) out->bytes = offset + bytes;
    return LM_OK;
}

lm_status lm_output_append(lm_output *out, const void *data, int64_t bytes, lm_error *err) {
    return lm_output_write_at(out, out->bytes, data, bytes, err);
}

lm_status lm_output_finish(lm_output *out, lm_error *err) {
    if (out->descriptor < 0) return LM_OK;
    lm_status status = fsync(out->descriptor) == 0 ? LM_OK : lm_write_failure(out->path, err);
    if (close(out->descriptor) != 0 && !status) status = lm_write_failure(out->path, err);
    out->descriptor = -1;
    return status;
}

lm_status lm_output_publish(lm_output *out, lm_error *err) {
    assert(out->temporary);
    LM_TRY(lm_output_finish(out, err));
    LM_TRY(lm_publish(out->temporary, out->path, err));
    free(out->temporary);
    out->temporary = NULL;
    return LM_OK;
}

void lm_output_close(lm_output *out) {
    if (out->path && out->descriptor >= 0) close(out->descriptor);
    if (out->temporary) unlink(out->temporary);
    free(out->temporary);
    free(out->path);
    *out = (lm_output){0};
}

lm_status lm_write_file(const char *path, const void *data, int64_t bytes, lm_error *err) {
    lm_output out;
    lm_status status = lm_output_open(&out, path, err);
    if (!status) status = lm_output_append(&out, data, bytes, err);
    if (!status) status = lm_output_publish(&out, err);
    lm_output_close(&out);
    return status;
}

static lm_path aside_path(const char *path) {
    return lm_path_of("%s.replaced-%d", path, (int)getpid());
}

static lm_status set_aside(const char *path, lm_error *err) {
    if (lm_is_folder(path)) return lm_refuse(err, "%s: is a folder; remove it or choose another place", path);
    return rename(path, aside_path(path).text) == 0 || errno == ENOENT ? LM_OK : lm_write_failure(path, err);
}

static lm_status move_in(const char *path, lm_error *err) {
    return rename(lm_temporary_path(path).text, path) == 0 ? LM_OK : lm_write_failure(path, err);
}

/* The syncs keep the order of the three steps across a power cut. */
static lm_status replace_all(int64_t *arrived, const char *const *paths, int64_t count, lm_error *err) {
    const char *last = paths[count - 1];
    lm_path folder = lm_path_folder(last);
    LM_TRY(set_aside(last, err));
    LM_TRY(lm_sync_path(folder.text, err));
    for (; *arrived < count - 1; ++*arrived) {
        LM_TRY(set_aside(paths[*arrived], err));
        LM_TRY(move_in(paths[*arrived], err));
    }
    LM_TRY(lm_sync_path(folder.text, err));
    LM_TRY(move_in(last, err));
    ++*arrived;
    return lm_sync_path(folder.text, err);
}

lm_status lm_file_set_publish(const char *const *paths, int64_t count, lm_error *err) {
    int64_t arrived = 0;
    lm_status status = replace_all(&arrived, paths, count, err);
    while (status && arrived > 0)
        unlink(paths[--arrived]);
    for (int64_t i = 0; i < count; i++) {
        if (status)
            rename(aside_path(paths[i]).text, paths[i]);
        else
            unlink(aside_path(paths[i]).text);
    }
    return status;
}

lm_status lm_scratch_open(lm_scratch *scratch, const char *beside, lm_error *err) {
    *scratch = (lm_scratch){0};
    /* NFS and Lustre have no O_TMPFILE. */
    lm_path name = lm_temporary_path(beside);
    int descriptor = open(name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0) return lm_write_failure(beside, err);
    scratch->out = (lm_output){.path = lm_format("%s", name.text), .descriptor = descriptor};
    scratch->in = (lm_input){scratch->out.path, descriptor};
    return unlink(name.text) == 0 ? LM_OK : lm_write_failure(name.text, err);
}

void lm_scratch_close(lm_scratch *scratch) {
    lm_output_close(&scratch->out);
    *scratch = (lm_scratch){0};
}
