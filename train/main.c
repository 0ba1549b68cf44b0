#include <signal.h>

#include "common/base/log.h"
#include "common/base/results.h"
#include "common/runtime/ranks_main.h"
#include "common/self_test/self_test.h"
#include "train/options/length.h"
#include "train/planning/forecast.h"
#include "train/run.h"

/* This runs before the libraries' constructors, some of which start threads. */
__attribute__((section(".preinit_array"), used)) static void (*const block_signals)(void) = lm_clock_block_signals;

static void print_method(const char *kind, const char *name, const char *summary, const char *main_lr) {
    lm_print_json(
        json_pack("{s:s, s:s, s:s?, s:s*}", "kind", kind, "name", name, "summary", summary, "main_lr", main_lr), 0);
}

static void list_methods(void) {
    for (const lm_method *const *method = lm_methods; *method; method++)
        print_method("optimizer", (*method)->name, (*method)->summary, lm_method_main_lr(*method));
    for (const lm_peft_choice *choice = lm_peft_choices(); choice->model.name; choice++)
        print_method("peft_model", choice->model.name, choice->model.summary, NULL);
}

/* A length in epochs is not known without the data. Printing the default would make it a bound in --config. */
static void print_options(const lm_command *command) {
    json_t *options = lm_command_json(command, false);
    if (lm_length_is_in_epochs(command)) json_object_set_new(options, "num_training_steps", json_null());
    lm_print_json(options, JSON_INDENT(2));
}

static lm_status answer(const lm_train_options *o, lm_error *err) {
    if (o->list_methods)
        list_methods();
    else if (o->list_recipes)
        LM_TRY(lm_recipe_print_list(err));
    else
        print_options(&o->command);
    return lm_flush_results(err);
}

static lm_status start(lm_run *run, int argc, char **argv, lm_error *err) {
    double launched = lm_now();
    lm_train_options *o = &run->options;
    LM_TRY(lm_options_parse(o, run->comm, argc, argv, err));
    if (o->command.answered) return LM_OK;
    if (o->list_methods || o->list_recipes || o->print_options) return run->comm->rank == 0 ? answer(o, err) : LM_OK;
    lm_watchdog_set_timeouts(o->watchdog);
    if (o->self_test || o->plan) lm_clock_unblock_signals();
    if (o->self_test) return lm_self_test(run->comm, &o->device, o->self_test_only, err);
    if (o->plan) return lm_forecast_print(o, run->comm, err);
    signal(SIGPIPE, SIG_IGN); /* Ctrl-C also ends a reader of the log, and the run has yet to save. */
    LM_TRY(lm_run_setup(run, launched, err));
    return lm_run_loop(run, err);
}

static lm_status train(const lm_comm *comm, int argc, char **argv, lm_error *err) {
    lm_run run = {.comm = comm};
    lm_status status = start(&run, argc, argv, err);
    lm_run_teardown(&run, status);
    return status;
}

int main(int argc, char **argv) {
    static const char *const questions[] = {"plan", "print_options", "list_methods", "list_recipes", NULL};
    return lm_run_on_ranks("lm-train", questions, train, argc, argv);
}
