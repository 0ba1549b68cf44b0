#include "common/base/paths.h"

#include <dirent.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"

lm_path lm_path_of(const char *format, ...) {
    lm_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

lm_path lm_path_join(const char *folder, const char *name) {
    return lm_path_of("%s%s%s", folder, lm_ends_with(folder, "/") ? "" : "/", name);
}

lm_path lm_path_folder(const char *path) {
    lm_path copy = lm_path_of("%s", path);
    return lm_path_of("%s", dirname(copy.text));
}

lm_path lm_path_name(const char *path) {
    lm_path copy = lm_path_of("%s", path);
    return lm_path_of("%s", basename(copy.text));
}

lm_path lm_path_stem(const char *path) {
    lm_path name = lm_path_name(path);
    char *dot = strrchr(name.text, '.');
    if (dot && dot != name.text) *dot = '\0';
    return name;
}

lm_path lm_path_in_prefix(const char *relative) {
    lm_path program = {0};
    if (readlink("/proc/self/exe", program.text, sizeof program.text - 1) < 0) return lm_path_of("%s", relative);
    return lm_path_join(lm_path_folder(lm_path_folder(program.text).text).text, relative);
}

bool lm_ends_with(const char *text, const char *suffix) {
    size_t text_length = strlen(text), suffix_length = strlen(suffix);
    return text_length >= suffix_length && strcmp(text + text_length - suffix_length, suffix) == 0;
}

bool lm_path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool lm_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool lm_same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

int64_t lm_file_bytes(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

void lm_path_list_add(lm_path_list *paths, const char *path) {
    paths->items = lm_grow(paths->items, &paths->capacity, paths->count + 1, sizeof *paths->items);
    paths->items[paths->count++] = lm_format("%s", path);
}

void lm_path_list_free(lm_path_list *paths) {
    for (int64_t i = 0; i < paths->count; i++)
        free(paths->items[i]);
    free(paths->items);
    *paths = (lm_path_list){0};
}

static bool matches(const char *name, const char *pattern) {
    return pattern ? fnmatch(pattern, name, FNM_PERIOD) == 0 : strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

bool lm_list_folder(lm_path_list *names, const char *folder, const char *pattern) {
    struct dirent **entries;
    *names = (lm_path_list){0};
    int count = scandir(folder, &entries, NULL, alphasort);
    if (count < 0) return false;
    for (int i = 0; i < count; i++) {
        if (matches(entries[i]->d_name, pattern)) lm_path_list_add(names, entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
    return true;
}

lm_path lm_shell_word(const char *text) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";
    static const char quote[] = "'\\''";
    if (text[0] && text[strspn(text, plain)] == '\0') return lm_path_of("%s", text);
    lm_path word = {"'"};
    char *end = word.text + 1;
    for (const char *c = text; *c && end + sizeof quote < word.text + PATH_MAX; c++)
        end = stpcpy(end, *c == '\'' ? quote : (char[]){*c, '\0'});
    *end = '\'';
    return word;
}

lm_path lm_shell_path(const char *path) {
    return lm_shell_word(lm_path_of("%s%s", path[0] == '-' ? "./" : "", path).text);
}
