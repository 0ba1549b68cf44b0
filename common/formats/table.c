#include "common/formats/table.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/base/files.h"
#include "common/base/json.h"

enum { MAGIC_BYTES = 8, MAX_SCHEMA_BYTES = 1 << 28 };

/* A stream has no magic number. It starts with four bytes of ones and the length of its schema, which is padded. */
lm_table_format lm_table_format_of(lm_span head) {
    if (lm_span_starts_with(head, lm_span_of("PAR1"))) return LM_PARQUET;
    if (head.bytes < MAGIC_BYTES) return LM_NOT_A_TABLE;
    if (memcmp(head.data, "ARROW1\0\0", MAGIC_BYTES) == 0) return LM_ARROW_FILE;
    int32_t words[2];
    memcpy(words, head.data, sizeof words);
    bool is_stream = words[0] == -1 && words[1] > 0 && words[1] < MAX_SCHEMA_BYTES && words[1] % 4 == 0;
    return is_stream ? LM_ARROW_STREAM : LM_NOT_A_TABLE;
}

static lm_status read_format(lm_table_format *format, const char *path, lm_error *err) {
    lm_input in;
    uint8_t head[MAGIC_BYTES];
    lm_status status = lm_input_open(&in, path, err);
    int64_t bytes = status ? 0 : in.bytes < MAGIC_BYTES ? in.bytes : MAGIC_BYTES;
    if (!status) status = lm_input_read(&in, head, 0, bytes, err);
    lm_input_close(&in);
    *format = status ? LM_NOT_A_TABLE : lm_table_format_of((lm_span){head, bytes});
    return status;
}

/* Opening a named pipe would use up its writer. */
lm_table_format lm_table_format_of_file(const char *path) {
    struct stat info;
    lm_table_format format;
    lm_error ignored;
    bool is_file = stat(path, &info) == 0 && S_ISREG(info.st_mode);
    return is_file && !read_format(&format, path, &ignored) ? format : LM_NOT_A_TABLE;
}

const char *lm_table_format_name(lm_table_format format) {
    return format == LM_PARQUET ? "Parquet" : "Arrow";
}

/* The module stays loaded. If it is NULL after load_module, `load_failure` says why. */
static const lm_arrow_module *module;
static lm_error load_failure;

static void load_module(void) {
    lm_path path = lm_path_in_prefix("lib/lmsuite-arrow.so");
    if (!lm_path_exists(path.text)) {
        lm_error_set(&load_failure,
                     "%s is missing; run scripts/setup.sh, or get Apache Arrow from a module, conda-forge or "
                     "pip install pyarrow, and then build lmsuite again (see docs/install.md)",
                     path.text);
        return;
    }
    /* The module is linked to bind at once. The libraries' own thousands of calls wait until they are made. */
    void *library = dlopen(path.text, RTLD_LAZY);
    const lm_arrow_module *found = library ? dlsym(library, LM_ARROW_MODULE_SYMBOL) : NULL;
    if (!library)
        lm_error_set(&load_failure,
                     "it cannot be loaded: %s; put the folder of the Arrow libraries that it was built with on "
                     "LD_LIBRARY_PATH, or build lmsuite again (see docs/install.md)",
                     dlerror());
    else if (!found || found->version != LM_ARROW_MODULE_VERSION)
        lm_error_set(&load_failure, "%s is not this version's; build lmsuite again", path.text);
    else
        module = found;
}

/* The file is not at fault, so this is no refusal, which --skip_bad would excuse. */
static lm_status require_module(const char *path, lm_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_module);
    return module ? LM_OK
                  : lm_fail(err, "%s: Parquet and Arrow need the Arrow module, and %s", path, load_failure.message);
}

lm_status lm_table_open(lm_table *table, const lm_table_request *request, lm_error *err) {
    lm_table_format format = LM_ARROW_STREAM;
    *table = (lm_table){0};
    if (!request->read) LM_TRY(read_format(&format, request->path, err));
    if (format == LM_NOT_A_TABLE)
        return lm_refuse(err, "%s: byte 0: the file is not Parquet or Arrow; download or copy it again", request->path);
    LM_TRY(require_module(request->path, err));
    return module->open(&table->reader, &table->groups, format, request, err);
}

void lm_table_select(lm_table *table, int64_t first, int64_t end) {
    module->select(table->reader, first, end);
}

lm_status lm_table_next(lm_table_row *row, lm_table *table, lm_error *err) {
    return module->next(row, table->reader, err);
}

void lm_table_close(lm_table *table) {
    if (table->reader) module->close(table->reader);
    *table = (lm_table){0};
}

static const char STATE[] = "state.json", SPLITS[] = "dataset_dict.json", SAVE_AGAIN[] = "save the dataset again";

/* Other programs write a state.json too. */
static bool has_state(const char *folder) {
    lm_path path = lm_path_join(folder, STATE);
    json_t *state = NULL;
    lm_error ignored;
    if (lm_file_bytes(path.text) < 0) return false;
    if (lm_json_load(&state, path.text, 0, &ignored))
        return lm_path_exists(lm_path_join(folder, "dataset_info.json").text);
    bool lists_files = json_object_get(state, "_data_files");
    json_decref(state);
    return lists_files;
}

/* A dataset on the hub may have kept the dataset_dict.json of its source, without the folders of its splits. */
static bool has_splits(const char *folder) {
    lm_path_list names;
    bool found = false;
    if (!lm_path_exists(lm_path_join(folder, SPLITS).text) || !lm_list_folder(&names, folder, NULL)) return false;
    for (int64_t i = 0; i < names.count && !found; i++)
        found = has_state(lm_path_join(folder, names.items[i]).text);
    lm_path_list_free(&names);
    return found;
}

bool lm_is_saved_dataset(const char *folder) {
    return has_state(folder) || has_splits(folder);
}

/* This gives NULL unless the value names something in the folder itself. */
static const char *entry_name(const json_t *value) {
    const char *name = json_string_value(value);
    return name && name[0] && !strchr(name, '/') && strcmp(name, "..") != 0 ? name : NULL;
}

static lm_status list_data_files(lm_path_list *paths, const char *folder, const json_t *state, lm_error *err) {
    const json_t *files = json_object_get(state, "_data_files");
    lm_path path = lm_path_join(folder, STATE);
    if (json_array_size(json_object_get(state, "_indices_data_files")) > 0)
        return lm_refuse(err, "%s: an old release of datasets saved a selection of rows; load it, and %s", path.text,
                         SAVE_AGAIN);
    if (json_array_size(files) == 0)
        return lm_refuse(err, "%s: \"_data_files\" lists no file, so the dataset has no rows; name another", path.text);
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *name = entry_name(json_object_get(json_array_get(files, i), "filename"));
        if (!name)
            return lm_refuse(err, "%s: entry %zu of \"_data_files\" names no file of its folder; %s", path.text, i + 1,
                             SAVE_AGAIN);
        lm_path file = lm_path_join(folder, name);
        if (!lm_input_may_exist(file.text))
            return lm_refuse(err, "%s: is missing, and %s lists it; copy the folder again", file.text, STATE);
        lm_path_list_add(paths, file.text);
    }
    return LM_OK;
}

static lm_status choose_split(lm_path *split, const char *folder, const json_t *splits, lm_error *err) {
    lm_path names = {0};
    size_t count = json_array_size(splits);
    for (size_t i = 0; i == 0 || i < count; i++) {
        const char *name = entry_name(json_array_get(splits, i));
        if (!name)
            return lm_refuse(err, "%s: \"splits\" is no list of folders; %s", lm_path_join(folder, SPLITS).text,
                             SAVE_AGAIN);
        if (i == 0 || strcmp(name, "train") == 0) *split = lm_path_join(folder, name);
        names = lm_path_of("%s%s%s", names.text, i > 0 ? ", " : "", name);
    }
    if (count == 1) return LM_OK;
    return lm_refuse(err, "%s: is a DatasetDict with the splits %.1000s; name the folder of one, such as %s", folder,
                     names.text, lm_shell_path(split->text).text);
}

lm_status lm_saved_dataset_files(lm_path_list *paths, const char *folder, lm_error *err) {
    lm_path split = lm_path_of("%s", folder);
    json_t *root;
    if (!has_state(folder)) {
        LM_TRY(lm_json_load(&root, lm_path_join(folder, SPLITS).text, 0, err));
        lm_status status = choose_split(&split, folder, json_object_get(root, "splits"), err);
        json_decref(root);
        LM_TRY(status);
    }
    LM_TRY(lm_json_load(&root, lm_path_join(split.text, STATE).text, 0, err));
    lm_status status = list_data_files(paths, split.text, root, err);
    json_decref(root);
    return status;
}
