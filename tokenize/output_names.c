#include "tokenize/output_names.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/documents/file_names.h"

typedef struct {
    const lm_listed_input *input;
    char *file;   /* the last part of the path */
    char *folder; /* the rest; absolute once it is resolved */
    bool resolved;
    int folders; /* how many of them the name begins with */
    bool keeps_suffixes;
    char **name;
} naming;

/* The slash before the last `count` parts of `folder`, or its start if it has no more. */
static const char *last_folders(const char *folder, int count) {
    const char *at = folder + strlen(folder);
    while (count > 0 && at > folder)
        count -= *--at == '/';
    return at;
}

static void make_name(naming *n) {
    const char *folders = last_folders(n->folder, n->folders);
    folders += *folders == '/';
    free(*n->name);
    *n->name =
        lm_format("%s%s%s", folders, *folders ? "/" : "", n->keeps_suffixes ? n->file : lm_bare_name(n->file).text);
    for (char *slash = *n->name; (slash = strchr(slash, '/'));)
        *slash = '-';
}

/* Links that were met inside a given folder keep their own names. */
static void resolve(naming *n) {
    if (n->resolved) return;
    const char *inner = last_folders(n->folder, n->input->folder_depth);
    char *outer = realpath(lm_path_of("%.*s/", (int)(inner - n->folder), n->folder).text, NULL);
    char *folder = outer ? lm_format("%s%s", outer, inner) : lm_format("%s", n->folder);
    free(outer);
    free(n->folder);
    n->folder = folder;
    n->resolved = true;
}

static bool can_lengthen(const naming *n) {
    return last_folders(n->folder, n->folders) > n->folder;
}

static lm_status tell_apart(naming *group, int64_t count, lm_error *err) {
    bool one_folder = true, changed = false;
    for (naming *n = group; n < group + count; n++) {
        resolve(n);
        one_folder &= strcmp(n->folder, group->folder) == 0;
    }
    bool one_file = one_folder && strcmp(group[0].file, group[count - 1].file) == 0;
    for (naming *n = group; n < group + count && !one_file; n++) {
        bool lengthens = !one_folder && can_lengthen(n);
        changed |= lengthens || !n->keeps_suffixes;
        n->folders += lengthens;
        n->keeps_suffixes |= !lengthens;
        make_name(n);
    }
    if (changed) return LM_OK;
    return lm_refuse(err, "%s and %s would both become %s.bin; name a file only once, or rename one",
                     group[0].input->path, group[1].input->path, *group->name);
}

static int compare_namings(const void *left, const void *right) {
    const naming *a = left, *b = right;
    int order = strcmp(*a->name, *b->name);
    return order ? order : strcmp(a->file, b->file);
}

/* A longer name may meet another, so this goes round until none is shared. */
static lm_status make_distinct(naming *all, int64_t count, lm_error *err) {
    for (bool distinct = false; !distinct;) {
        distinct = true;
        qsort(all, (size_t)count, sizeof *all, compare_namings);
        for (int64_t first = 0, end; first < count; first = end) {
            for (end = first + 1; end < count && strcmp(*all[first].name, *all[end].name) == 0; end++)
                distinct = false;
            if (end > first + 1) LM_TRY(tell_apart(all + first, end - first, err));
        }
    }
    return LM_OK;
}

lm_status lm_name_outputs(char **names, const lm_inputs *inputs, const char *stdin_name, lm_error *err) {
    naming *all = lm_alloc(inputs->count, sizeof *all);
    for (int64_t i = 0; i < inputs->count; i++) {
        const lm_listed_input *input = &inputs->items[i];
        const char *path = strcmp(input->path, "-") == 0 ? stdin_name : input->path;
        all[i] = (naming){input, lm_format("%s", lm_path_name(path).text), lm_format("%s", lm_path_folder(path).text),
                          .folders = input->folder_depth, .name = &names[i]};
        make_name(&all[i]);
    }
    lm_status status = make_distinct(all, inputs->count, err);
    for (int64_t i = 0; i < inputs->count; i++) {
        free(all[i].file);
        free(all[i].folder);
    }
    free(all);
    return status;
}
