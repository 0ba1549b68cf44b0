#include "train/planning/report.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/runtime/gpu.h"

static bool fits(const lm_forecast *f) {
    return f->need.total <= f->need.available;
}

static void set_count(json_t *object, const char *key, int64_t count) {
    json_object_set_new(object, key, json_integer(count));
}

json_t *lm_forecast_json(const lm_forecast *f) {
    const lm_scenario *s = &f->scenario;
    bool limited = lm_forecast_has_limit(f);
    json_t *memory = json_object();
    for (int category = 0; category < LM_MEMORY_CATEGORIES; category++)
        set_count(memory, lm_memory_category_names[category], f->need.bytes[category]);
    set_count(memory, "process", f->need.process);
    set_count(memory, "total", f->need.total);

    json_t *object = json_pack("{s:s, s:s}", "device", lm_device_is_gpu(&s->run->device) ? "cuda" : "cpu", "dtype",
                               lm_float_dtype_names[s->dtype]);
    set_count(object, "ranks", s->ranks);
    set_count(object, "parameters", f->parameters);
    set_count(object, "trainable_parameters", f->trained_parameters);
    set_count(object, "total_batch_size", s->total_batch_size);
    set_count(object, "batch_size", s->batch_size);
    set_count(object, "micro_batches", f->micro_batches);
    json_object_set_new(object, "memory", memory);
    json_object_set_new(object, "available_memory", limited ? json_integer(f->need.available) : json_null());
    json_object_set_new(object, "fits", limited ? json_boolean(fits(f)) : json_null());
    json_object_set_new(object, "largest_batch_size", limited ? json_integer(f->largest_batch_size) : json_null());
    json_object_set_new(object, "advice",
                        f->advice.ranks == 0 ? json_null()
                                             : json_pack("{s:i, s:s, s:b}", "ranks", f->advice.ranks, "flags",
                                                         f->advice.flags, "changes_result", f->advice.changes_result));
    set_count(object, "bytes_sent", f->bytes_sent);
    set_count(object, "bytes_sent_at_refresh", f->bytes_sent_at_refresh);
    set_count(object, "checkpoint_bytes", f->checkpoint_bytes);
    return object;
}

static void print_row(const char *label, const char *value, const char *note) {
    printf("%-22s%12s%s%s\n", label, value, note[0] ? "  " : "", note);
}

static void print_bytes(const char *label, int64_t bytes, const char *note) {
    print_row(label, lm_bytes_text((double)bytes).text, note);
}

static void print_count(const char *label, int64_t count) {
    print_row(label, lm_count_text((double)count).text, "");
}

static lm_path origin_of_limit(const lm_scenario *s) {
    if (lm_device_is_gpu(&s->run->device))
        return lm_path_of("--device_memory, less %s for CUDA%s (not measured on a GPU) and part-used pages",
                          lm_bytes_text((double)lm_gpu_allowance(s->ranks)).text, s->ranks > 1 ? " and NCCL" : "");
    if (s->run->options.device.device_memory != LM_UNSET) return lm_path_of("--device_memory");
    return lm_path_of("a rank's share of this machine; --device_memory plans for another");
}

static void print_memory(const lm_forecast *f) {
    static const char *const notes[LM_MEMORY_CATEGORIES] = {
        [LM_MEMORY_WORKSPACE] = "the optimizer's scratch, with that of SVDs",
        [LM_MEMORY_BUFFERS] = "what travels between ranks, and the passes' copies of projectors"};
    puts(f->scenario.ranks > 1 ? "peak memory of the fullest rank" : "peak memory");
    for (int category = 0; category < LM_MEMORY_CATEGORIES; category++)
        if (f->need.bytes[category] > 0)
            print_bytes(lm_path_of("  %s", lm_memory_category_names[category]).text, f->need.bytes[category],
                        notes[category] ? notes[category] : "");
    print_bytes("  process", f->need.process, "libraries and their scratch");
    print_bytes("  total", f->need.total, lm_path_of("%" PRId64 " bytes", f->need.total).text);
    if (!lm_forecast_has_limit(f)) {
        print_row("  available", "unknown", "give --device_memory to see what fits");
        return;
    }
    print_bytes("  available", f->need.available, origin_of_limit(&f->scenario).text);
    print_row("largest --batch_size",
              f->largest_batch_size ? lm_path_of("%" PRId64, f->largest_batch_size).text : "none", "");
}

void lm_forecast_print_table(const lm_forecast *f) {
    const lm_scenario *s = &f->scenario;
    const lm_run *run = s->run;
    printf("plan for %d x %s in %s, with --optimizer %s\n", s->ranks, run->device.description,
           lm_float_dtype_names[s->dtype], run->optimizer.method->name);
    printf("an update has %" PRId64 " rows of %" PRId64 "; a rank takes them in %" PRId64 " micro-batch%s of %" PRId64
           "\n\n",
           s->total_batch_size, run->options.max_length, f->micro_batches, f->micro_batches == 1 ? "" : "es",
           s->batch_size);
    print_count("parameters", f->parameters);
    print_count("trainable parameters", f->trained_parameters);
    print_memory(f);
    print_bytes("sent an update", f->bytes_sent, s->ranks > 1 ? "by each rank" : "");
    if (f->bytes_sent_at_refresh != f->bytes_sent) print_bytes("sent at a refresh", f->bytes_sent_at_refresh, "");
    print_bytes("checkpoint", f->checkpoint_bytes, "");
    if (!fits(f))
        printf("\nThe run does not fit; %s.\n", lm_advice_text(&f->advice, s).text);
    else if (lm_forecast_has_limit(f))
        puts("\nThe run fits.");
}
