#include "evaluate/compare/curves.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/run_history.h"
#include "kernels/counts.h"

/* An observation is a line of metrics, with its position on each axis. What is not known is NaN. */
typedef struct {
    json_t *line;
    int64_t step;
    double x[LM_X_AXES];
    double perplexity; /* It is NaN in a step's line. */
    bool is_inherited;
} observation;

typedef struct observer {
    const lm_record *run;
    const lm_table_row *row;
    void (*take)(const struct observer *self, const observation *seen);
    FILE *out;                 /* Only the export has a file. */
    int64_t step, scored_step; /* These are the latest of each kind of line. */
    double tokens, seconds;
} observer;

/* One curve through scores of different data would show a change of data as a change of the model. A branch may also
 * repeat its parent's last score. */
static bool takes_score(observer *o, observation *seen) {
    lm_evaluation score;
    lm_validation last = lm_record_validation(o->run);
    if (!lm_record_evaluation_in(o->run, seen->line, seen->step, &score) || seen->step <= o->scored_step) return false;
    if (o->run->evaluation_count == 0) last.targets = score.validation.targets;
    if (!lm_same_validation(&score.validation, &last)) return false;
    o->scored_step = seen->step;
    seen->perplexity = score.perplexity;
    return true;
}

static bool takes_step(observer *o, const observation *seen) {
    double tokens = lm_number_in(seen->line, "tokens_seen");
    if (seen->step <= o->step || !(tokens >= 0)) return false;
    double own = o->step > 0 ? tokens - o->tokens : tokens / (double)seen->step;
    double seconds = own / lm_number_in(seen->line, "throughput_tokens");
    if (isfinite(seconds) && seconds > 0) o->seconds += seconds;
    o->step = seen->step, o->tokens = tokens;
    return true;
}

static lm_status observe_line(void *context, json_t *line, int64_t step, bool is_inherited, lm_error *err) {
    (void)err;
    observer *o = context;
    observation seen = {line, step, .perplexity = NAN, .is_inherited = is_inherited};
    if (!(json_object_get(line, LM_PERPLEXITY_KEY) ? takes_score(o, &seen) : takes_step(o, &seen))) return LM_OK;
    seen.x[LM_BY_STEPS] = (double)step;
    seen.x[LM_BY_TOKENS] = o->step > 0 || step == 0 ? o->tokens : NAN;
    seen.x[LM_BY_TIME] = o->seconds;
    o->take(o, &seen);
    return LM_OK;
}

/* A live run's newer lines are left out, so that the curves end where the table does. */
static lm_status observe(observer o, lm_error *err) {
    const lm_record *run = o.run;
    int64_t last_step = lm_max(run->step, run->evaluation_count > 0 ? lm_last_evaluation(run)->step : 0);
    o.scored_step = -1;
    return lm_history_read((lm_history_reader){observe_line, &o}, run->path, run->settings,
                           last_step > 0 ? last_step : INT64_MAX, err);
}

typedef struct {
    int64_t step;               /* This is the last of its steps. */
    double x[LM_X_AXES], value; /* These are sums over `count` steps. */
    double highest, count;
} curve_point;

/* A point holds the steps whose ceil(step / 2^halvings) is the same, so the points of two seeds can be matched. */
typedef struct lm_curve {
    curve_point points[LM_CURVE_POINTS + 1];
    int count, halvings;
} lm_curve;

static int64_t bucket_of(const lm_curve *curve, int index) {
    return lm_ceil_div(curve->points[index].step, (int64_t)1 << curve->halvings);
}

static void merge_last_if_in_same_bucket(lm_curve *curve) {
    if (curve->count < 2 || bucket_of(curve, curve->count - 1) != bucket_of(curve, curve->count - 2)) return;
    curve_point *last = &curve->points[--curve->count], *kept = last - 1;
    for (int axis = 0; axis < LM_X_AXES; axis++)
        kept->x[axis] += last->x[axis];
    kept->step = last->step, kept->value += last->value, kept->count += last->count;
    kept->highest = fmax(kept->highest, last->highest);
}

static void halve(lm_curve *curve) {
    int count = curve->count;
    curve->halvings++, curve->count = 0;
    for (int i = 0; i < count; i++) {
        curve->points[curve->count++] = curve->points[i];
        merge_last_if_in_same_bucket(curve);
    }
}

/* A diverged run's perplexity may be as high as a double goes, and its square must still be finite. */
static void add_point(lm_curve *curve, const observation *seen, double value) {
    if (!isfinite(value) || isnan(seen->x[LM_BY_TOKENS]) || seen->step > (int64_t)1 << 53) return;
    value = fmin(value, 1e100);
    curve_point *point = &curve->points[curve->count++];
    *point = (curve_point){seen->step, .value = value, .highest = value, .count = 1};
    memcpy(point->x, seen->x, sizeof point->x);
    merge_last_if_in_same_bucket(curve);
    while (curve->count > LM_CURVE_POINTS)
        halve(curve);
}

/* The metrics have the schedule of --lr, of which the main learning rate's is a multiple. An inherited step has the
 * multiple of the run that took it. */
static double main_lr(const observer *o, const observation *seen) {
    const json_t *options = o->run->options, *source = json_object_get(o->run->settings, LM_SOURCE_KEY);
    const json_t *runs = json_object_get(source, LM_SOURCE_RUNS_KEY);
    for (size_t i = 0;
         seen->is_inherited && i < json_array_size(runs) && (double)seen->step <= lm_number_in(source, "update_step");
         i++) {
        options = json_object_get(json_array_get(runs, i), "options");
        source = json_object_get(json_array_get(runs, i), LM_SOURCE_KEY);
    }
    double lr = lm_number_in(seen->line, "lr"), peak = lm_number_in(options, o->row->lr_option);
    return strcmp(o->row->lr_option, "lr") == 0 || isnan(peak) ? lr : lr / lm_number_in(options, "lr") * peak;
}

static void add_to_curves(const observer *o, const observation *seen) {
    lm_curve *curves = o->run->curves;
    add_point(&curves[LM_CURVE_VALIDATION], seen, seen->perplexity);
    if (!isnan(seen->perplexity)) return;
    add_point(&curves[LM_CURVE_LOSS], seen, lm_number_in(seen->line, "loss"));
    add_point(&curves[LM_CURVE_LR], seen, main_lr(o, seen));
    add_point(&curves[LM_CURVE_GRADNORM], seen, lm_number_in(seen->line, "gradnorm"));
}

lm_status lm_curves_read(lm_comparison *c, lm_error *err) {
    for (int row = 0; row < c->row_count; row++)
        for (const lm_record *run = c->rows[row].first; run; run = run->next_in_row) {
            c->runs[run - c->runs].curves = lm_alloc(LM_CURVES, sizeof(lm_curve));
            LM_TRY(observe((observer){run, &c->rows[row], add_to_curves}, err));
        }
    return LM_OK;
}

static bool all_diverged(const lm_record *run, int runs) {
    for (int i = 0; i < runs; i++, run = run->next_in_row)
        if (!run->has_diverged) return false;
    return true;
}

/* This copies the curves of the seeds that count, with the same buckets in all. */
static int align_seeds(lm_curve *curves, const lm_record *run, int runs, lm_curve_kind kind, int most_points) {
    int count = 0, halvings = 0;
    bool takes_diverged = all_diverged(run, runs);
    for (int i = 0; i < runs; i++, run = run->next_in_row) {
        if (run->curves[kind].count == 0 || run->has_diverged != takes_diverged) continue;
        lm_curve *curve = &curves[count++];
        for (*curve = run->curves[kind]; curve->count > most_points;)
            halve(curve);
        halvings = (int)lm_max(halvings, curve->halvings);
    }
    for (int i = 0; i < count; i++)
        while (curves[i].halvings < halvings)
            halve(&curves[i]);
    return count;
}

void lm_curves_pool(lm_series *series, const lm_record *first, int runs, lm_curve_kind kind, lm_x_axis x,
                    int most_points) {
    lm_curve *curves = lm_alloc(runs, sizeof *curves);
    int *next = lm_alloc(runs, sizeof *next), seeds = align_seeds(curves, first, runs, kind, most_points);
    series->points = lm_alloc(curves[0].count, sizeof *series->points);
    for (int i = 0; i < curves[0].count; i++) {
        double mean_x = 0, mean = 0, squares = 0; /* These are the sums of Welford's algorithm. */
        int seed = 0;
        for (int64_t bucket = bucket_of(curves, i); seed < seeds; seed++) {
            const lm_curve *curve = &curves[seed];
            while (next[seed] < curve->count && bucket_of(curve, next[seed]) < bucket)
                next[seed]++;
            if (next[seed] == curve->count || bucket_of(curve, next[seed]) != bucket) break;
            const curve_point *point = &curve->points[next[seed]];
            /* A mean would hide a spike of the gradient. */
            double value = kind == LM_CURVE_GRADNORM ? point->highest : point->value / point->count,
                   delta = value - mean;
            mean += delta / (seed + 1);
            squares += delta * (value - mean);
            mean_x += point->x[x] / point->count / seeds;
        }
        if (seed == seeds)
            series->points[series->count++] =
                (lm_plot_point){mean_x, mean, seeds > 1 ? sqrt(squares / (seeds - 1)) : 0};
    }
    free(next);
    free(curves);
}

/* A key such as eval_loss/NAME is exported where its part before the slash is. */
static bool is_exported(const char *key) {
    static const char *const names[] = {
        "loss", "lr", "gradnorm", "projected_gradnorm", "eval_loss", LM_PERPLEXITY_KEY, "optimizer"};
    for (int i = 0; i < LM_COUNT_OF(names); i++)
        if (strcspn(key, "/") == strlen(names[i]) && strncmp(key, names[i], strlen(names[i])) == 0) return true;
    return false;
}

static void write_number(FILE *out, double value, char after) {
    /* With 15 digits the highest double would round up to infinity. */
    if (isfinite(value)) fprintf(out, fabs(value) < 1e308 ? "%.15g" : "%.17g", value);
    fputc(after, out);
}

static void write_text(FILE *out, const char *text) {
    lm_write_csv_text(out, text);
    fputc(',', out);
}

static void write_metric(const observer *o, const observation *seen, const char *key, double value) {
    const json_t *seed = json_object_get(o->run->options, "seed");
    write_text(o->out, o->run->name);
    write_text(o->out, o->row->method);
    write_number(o->out, o->row->lr, ',');
    if (json_is_integer(seed)) fprintf(o->out, "%" PRId64, (int64_t)json_integer_value(seed));
    fputc(',', o->out);
    for (int axis = 0; axis < LM_X_AXES; axis++)
        write_number(o->out, seen->x[axis], ',');
    write_number(o->out, seen->is_inherited, ',');
    char *metric = lm_printable(key);
    write_text(o->out, metric);
    free(metric);
    write_number(o->out, value, '\n');
}

static void write_observation(const observer *o, const observation *seen) {
    const char *key;
    json_t *unused;
    json_object_foreach(seen->line, key, unused) {
        if (is_exported(key)) write_metric(o, seen, key, lm_number_in(seen->line, key));
    }
    if (json_object_get(seen->line, "lr") && strcmp(o->row->lr_option, "lr") != 0)
        write_metric(o, seen, o->row->lr_option, main_lr(o, seen));
}

lm_status lm_curves_write_csv(FILE *out, const lm_comparison *c, lm_error *err) {
    fputs(LM_CURVES_HEADING "\n", out);
    for (const lm_table_row *row = c->rows; row < c->rows + c->row_count; row++)
        for (const lm_record *run = row->first; run; run = run->next_in_row)
            LM_TRY(observe((observer){run, row, write_observation, out}, err));
    return LM_OK;
}
