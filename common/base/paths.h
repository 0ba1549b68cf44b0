/* This module builds paths, tells what is there, and quotes paths for a shell. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

/* An lm_path is passed by value. One that is too long is cut to a length that every system call still refuses. */
typedef struct {
    char text[PATH_MAX + 1];
} lm_path;

lm_path lm_path_of(const char *format, ...) LM_PRINTF(1);
lm_path lm_path_join(const char *folder, const char *name);
lm_path lm_path_folder(const char *path); /* It gives "." for a bare name. */
lm_path lm_path_name(const char *path);   /* It gives the last component. */
lm_path lm_path_stem(const char *path);   /* It gives the last component without its extension. */

/* This resolves a path in the folder above the running program's bin/: the build folder, or an install's prefix. */
lm_path lm_path_in_prefix(const char *relative);

bool lm_ends_with(const char *text, const char *suffix);
bool lm_path_exists(const char *path);
bool lm_is_folder(const char *path);
bool lm_same_file(const char *a, const char *b);
int64_t lm_file_bytes(const char *path); /* It gives -1 if there is no such file. */

/* A zeroed list is empty. */
typedef struct {
    char **items;
    int64_t count, capacity;
} lm_path_list;

void lm_path_list_add(lm_path_list *paths, const char *path);
void lm_path_list_free(lm_path_list *paths);

/* This lists the names in a folder that match a shell's pattern, or with NULL all but "." and "..", in the order of
 * their bytes. The folder may change while they are gone through. After a failure the list is empty, and errno has the
 * cause. */
bool lm_list_folder(lm_path_list *names, const char *folder, const char *pattern);

/* This quotes a user's text for a command that a message advises, so that a shell takes it as one word. A word too long
 * for an lm_path is cut. */
lm_path lm_shell_word(const char *text);

/* This quotes a path as lm_shell_word does, and keeps a program from taking it for an option. */
lm_path lm_shell_path(const char *path);
