#include "train/planning/forecast.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/log.h"
#include "common/base/results.h"
#include "train/checkpoint/contents.h"
#include "train/checkpoint/tensor_writer.h"
#include "train/parallel/windows.h"
#include "train/planning/traffic.h"
#include "train/run/data.h"
#include "train/run/provenance.h"

typedef struct {
    lm_scenario scenario;
    int64_t parameters, trained_parameters;
    lm_need need;
    int64_t micro_batches;      /* A step has this many if every sequence has its full length. */
    int64_t largest_batch_size; /* This is 0 if no batch size fits. */
    lm_advice advice;           /* There is advice only if the scenario does not fit. */
    lm_traffic traffic, traffic_at_refresh;
    lm_mode_comparison comparison; /* This has modes only if the command describes a cluster of several ranks. */
    int passes_at_refresh;
    int64_t checkpoint_bytes;
    int64_t snapshot_bytes; /* The fullest rank takes this much host memory to save in the background. */
    json_t *groups;         /* The forecast owns this list from lm_param_groups_json. */
} forecast;

static bool has_limit(const forecast *f) {
    return f->scenario.memory_bytes < LM_UNKNOWN_MEMORY;
}

static bool fits(const forecast *f) {
    return f->need.total <= f->need.available;
}

/* CPU ranks pool the machine's memory, unless --device_memory bounds each. */
static bool snapshot_fits(const forecast *f) {
    bool is_pooled = f->scenario.options->device.device_memory == LM_UNSET;
    int64_t bytes = is_pooled ? f->checkpoint_bytes / f->scenario.world_size : f->snapshot_bytes;
    return f->need.total + bytes <= f->need.available;
}

/* The fewest flags that make a run fit may send many times the bytes of the recommended mode. An inspected run keeps
 * its advice, which names the sizes that leave memory for the inspection. */
static void advise_recommended_mode(forecast *f) {
    const lm_mode_comparison *c = &f->comparison;
    if (c->count == 0 || c->best < 0 || lm_inspection_logs_tensors(f->scenario.inspection)) return;
    f->advice = (lm_advice){.world_size = f->scenario.world_size, .flags = c->modes[c->best].flags};
}

static lm_status make_forecast(forecast *f, lm_scenario scenario, lm_error *err) {
    *f = (forecast){scenario, .micro_batches = lm_scenario_micro_batches(&scenario)};
    LM_TRY(lm_scenario_need(&f->need, &scenario, err));
    if (has_limit(f)) f->largest_batch_size = lm_scenario_largest_batch(&scenario, 1, LM_MAX_BATCH_SEQUENCES);
    if (!fits(f)) f->advice = lm_scenario_advise(&scenario);
    if (scenario.options->cluster.is_described && scenario.world_size > 1)
        f->comparison = lm_traffic_compare_modes(&scenario);
    if (!fits(f)) advise_recommended_mode(f);

    lm_planned_rank planned;
    LM_TRY(lm_scenario_plan_rank(&planned, &scenario, 0, err));
    f->parameters = planned.trainer.model.parameters.values;
    f->trained_parameters = planned.trainer.model.parameters.trained_values;
    f->passes_at_refresh = lm_windows_passes(&planned.trainer.optimizer, f->micro_batches);
    f->checkpoint_bytes = lm_contents_total_bytes(&planned.trainer.optimizer);
    if (scenario.options->background_save)
        f->snapshot_bytes = lm_tensor_writer_largest_snapshot(&planned.trainer.optimizer);
    f->groups = lm_param_groups_json(&planned.trainer.groups, &planned.trainer.model);
    lm_status status = lm_traffic_count(&f->traffic, &f->traffic_at_refresh, &planned.trainer, &scenario, err);
    lm_trainer_free(&planned.trainer);
    return status;
}

static void set_count(json_t *object, const char *key, int64_t count) {
    json_object_set_new(object, key, json_integer(count));
}

static void set_traffic(json_t *object, lm_traffic traffic, const char *suffix) {
    set_count(object, lm_path_of("bytes_sent%s", suffix).text, traffic.by_rank);
    set_count(object, lm_path_of("bytes_within_node%s", suffix).text, traffic.within_node);
    set_count(object, lm_path_of("bytes_between_nodes%s", suffix).text, traffic.between_nodes);
}

static void set_comparison(json_t *object, const forecast *f) {
    const lm_mode_comparison *c = &f->comparison;
    json_t *modes = json_array();
    for (const lm_planned_mode *mode = c->modes; mode < c->modes + c->count; mode++) {
        json_t *entry =
            json_pack("{s:s, s:o, s:f}", "flags", mode->flags.text, "fits",
                      has_limit(f) ? json_boolean(mode->fits) : json_null(), "seconds_sending", mode->traffic.seconds);
        set_count(entry, "memory", mode->memory_bytes);
        set_count(entry, "micro_batches", mode->micro_batches);
        set_traffic(entry, mode->traffic, "");
        json_array_append_new(modes, entry);
    }
    json_object_set_new(object, "modes", modes);
    json_object_set_new(object, "recommended", c->best < 0 ? json_null() : json_string(c->modes[c->best].flags.text));
}

static json_t *forecast_json(const forecast *f) {
    const lm_scenario *s = &f->scenario;
    bool limited = has_limit(f);
    json_t *memory = json_object();
    for (int category = 0; category < LM_MEMORY_CATEGORIES; category++)
        set_count(memory, lm_memory_category_names[category], f->need.bytes[category]);
    set_count(memory, "process", f->need.process);
    set_count(memory, "total", f->need.total);

    json_t *object = json_pack("{s:s, s:s}", "device", lm_device_is_gpu(s->device) ? "cuda" : "cpu", "dtype",
                               lm_float_dtype_names[s->dtype]);
    set_count(object, "ranks", s->world_size);
    set_count(object, "nodes", s->options->cluster.nodes);
    set_count(object, "ranks_per_node", s->options->cluster.ranks_per_node);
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
                        f->advice.world_size == 0
                            ? json_null()
                            : json_pack("{s:i, s:s, s:b}", "ranks", f->advice.world_size, "flags", f->advice.flags.text,
                                        "changes_result", f->advice.changes_result));
    set_traffic(object, f->traffic, "");
    set_traffic(object, f->traffic_at_refresh, "_at_refresh");
    if (f->comparison.count > 0) set_comparison(object, f);
    set_count(object, "passes_at_refresh", f->passes_at_refresh);
    set_count(object, "checkpoint_bytes", f->checkpoint_bytes);
    set_count(object, "background_save_bytes", f->snapshot_bytes);
    json_object_set_new(object, "background_save_fits",
                        f->snapshot_bytes > 0 && !lm_device_is_gpu(s->device) ? json_boolean(snapshot_fits(f))
                                                                              : json_null());
    if (json_array_size(f->groups) > 0) json_object_set(object, "param_groups", f->groups);
    return object;
}

static void print_row(const char *label, const char *value, const char *note) {
    printf("%-22s%12s%s%s\n", label, value, note[0] ? "  " : "", note);
}

static void print_bytes(const char *label, int64_t bytes, const char *note) {
    print_row(label, lm_bytes_text((double)bytes).text, note);
}

static lm_path origin_of_limit(const lm_scenario *s) {
    if (lm_device_is_gpu(s->device))
        return lm_path_of("--device_memory, less %s for CUDA%s (not measured on a GPU) and part-used pages",
                          lm_bytes_text((double)lm_scenario_allowance(s)).text, s->world_size > 1 ? " and NCCL" : "");
    if (s->options->device.device_memory != LM_UNSET) return lm_path_of("--device_memory");
    return lm_path_of("a rank's share of this machine; --device_memory plans for another");
}

static void print_memory(const forecast *f) {
    static const char *const notes[LM_MEMORY_CATEGORIES] = {
        [LM_MEMORY_WORKSPACE] = "the optimizer's scratch, with that of SVDs",
        [LM_MEMORY_BUFFERS] = "for all-reduce and other collectives, and the passes' copies of projectors"};
    puts(f->scenario.world_size > 1 ? "peak memory of the fullest rank" : "peak memory");
    for (int category = 0; category < LM_MEMORY_CATEGORIES; category++)
        if (f->need.bytes[category] > 0)
            print_bytes(lm_path_of("  %s", lm_memory_category_names[category]).text, f->need.bytes[category],
                        notes[category] ? notes[category] : "");
    print_bytes("  process", f->need.process, "libraries and their scratch");
    print_bytes("  total", f->need.total, lm_path_of("%" PRId64 " bytes", f->need.total).text);
    if (!has_limit(f)) {
        print_row("  available", "unknown", "give --device_memory to see what fits");
        return;
    }
    print_bytes("  available", f->need.available, origin_of_limit(&f->scenario).text);
    print_row("largest --batch_size",
              f->largest_batch_size ? lm_path_of("%" PRId64, f->largest_batch_size).text : "none", "");
}

static void print_traffic(const forecast *f, const char *label, lm_traffic traffic, const char *note) {
    print_bytes(label, traffic.by_rank, note);
    if (f->scenario.options->cluster.nodes == 1) return;
    print_bytes("  within a node", traffic.within_node, "by all of a node's ranks together");
    print_bytes("  between nodes", traffic.between_nodes, "by each node");
}

static void print_comparison(const forecast *f) {
    const lm_cluster_options *cluster = &f->scenario.options->cluster;
    const lm_mode_comparison *c = &f->comparison;
    printf("\non %" PRId64 " node%s of %" PRId64
           ", at %g GB/s within a node and %g GB/s out of it (computed, not measured)\n",
           cluster->nodes, cluster->nodes == 1 ? "" : "s", cluster->ranks_per_node, cluster->intra_node_bandwidth,
           cluster->inter_node_bandwidth);
    printf("%12s%6s%15s%15s%12s\n", "memory", "fits", "within a node", "between nodes", "sending, s");
    for (const lm_planned_mode *mode = c->modes; mode < c->modes + c->count; mode++)
        printf("%12s%6s%15s%15s%12.3f  %s\n", lm_bytes_text((double)mode->memory_bytes).text,
               !has_limit(f) ? "?"
               : mode->fits  ? "yes"
                             : "no",
               lm_bytes_text((double)mode->traffic.within_node).text,
               lm_bytes_text((double)mode->traffic.between_nodes).text, mode->traffic.seconds, mode->flags.text);
    if (c->best >= 0) printf("recommended%s: %s\n", has_limit(f) ? "" : ", if it fits", c->modes[c->best].flags.text);
}

static void print_line(const char *line) {
    puts(line);
}

static void print_table(const forecast *f) {
    const lm_scenario *s = &f->scenario;
    printf("plan for %d x %s in %s, with --optimizer %s\n", s->world_size, s->device->description,
           lm_float_dtype_names[s->dtype], s->options->optimizer.method->name);
    printf("a step has %" PRId64 " sequences of length %" PRId64 "; a rank takes them in %" PRId64
           " micro-batch%s of %" PRId64 "\n\n",
           s->total_batch_size, s->options->max_length, f->micro_batches, f->micro_batches == 1 ? "" : "es",
           s->batch_size);
    print_row("parameters", lm_count_text((double)f->parameters).text, "");
    print_row("trainable parameters", lm_count_text((double)f->trained_parameters).text, "");
    print_memory(f);
    if (f->passes_at_refresh > 1)
        print_row("passes at a refresh", lm_path_of("%d", f->passes_at_refresh).text,
                  "more --refresh_memory makes them fewer");
    print_traffic(f, "sent per step", f->traffic, s->world_size > 1 ? "by each rank" : "");
    if (f->traffic_at_refresh.by_rank != f->traffic.by_rank)
        print_traffic(f, "sent at a refresh", f->traffic_at_refresh, "");
    print_bytes("checkpoint", f->checkpoint_bytes, "");
    if (f->snapshot_bytes > 0)
        print_bytes("background save", f->snapshot_bytes,
                    lm_device_is_gpu(s->device) || snapshot_fits(f)
                        ? "of host memory on the fullest rank, if it is spare"
                        : "of host memory, which is not spare, so saves will pause the training");
    if (json_array_size(f->groups) > 0) putchar('\n');
    lm_param_groups_describe(f->groups, print_line);
    if (f->comparison.count > 0) print_comparison(f);
    if (!fits(f))
        printf("\nThe run does not fit; %s.\n", lm_scenario_advice_text(s, &f->advice).text);
    else if (has_limit(f))
        puts("\nThe run fits.");
}

static lm_status print_forecast(lm_train_options *o, const lm_start *start, lm_train_data *data, lm_device *device,
                                const lm_comm *comm, lm_error *err) {
    lm_model_config config = {0};
    forecast f;
    LM_TRY(lm_device_describe(device, comm, (int)o->ranks, (int)o->cluster.ranks_per_node, &o->device, err));
    /* --vocab_size 0 takes the tokenizer's length, which is the one size that needs the data. */
    if (o->sizes.vocab_size == 0 && o->data_path) LM_TRY(lm_data_open_corpus(data, o, start, err));
    LM_TRY(lm_data_choose_tokenizer(data, o, start, err));
    LM_TRY(lm_start_choose_config(&config, start, o, data->tokenizer, err));
    lm_status status = make_forecast(&f, lm_scenario_choose(o, device, &config, start, (int)o->ranks), err);
    if (!status) status = lm_data_preview(data, o, start, err);
    if (!status && o->json) lm_print_json(forecast_json(&f), JSON_INDENT(2));
    if (!status && !o->json) print_table(&f);
    json_decref(f.groups);
    return status ? status : lm_flush_results(err);
}

lm_status lm_forecast_print(lm_train_options *o, const lm_comm *comm, lm_error *err) {
    lm_start start = {0};
    lm_train_data data = {0};
    lm_device device = {0};
    lm_status status = lm_start_find(&start, o, comm, err);
    if (!status) status = lm_provenance_check(&start, o, comm, err);
    if (!status && comm->rank == 0) status = print_forecast(o, &start, &data, &device, comm, err);
    lm_device_close(&device);
    lm_data_close(&data);
    lm_start_close(&start);
    return status;
}
