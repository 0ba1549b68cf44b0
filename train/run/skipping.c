#include "train/run/skipping.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"

lm_status lm_skip_update(lm_run *run, const lm_update_metrics *update, const lm_parameter *bad, lm_error *err) {
    lm_progress_counts *counts = &run->counts;
    counts->skipped_steps++;
    if (isfinite(update->loss) && lm_loss_scale_back_off(&run->loss_scale)) {
        lm_log("update %" PRId64 ": skipped, as a gradient overflowed; the loss scale is now %.0f (%" PRId64
               " skipped so far)",
               update->update_step, run->loss_scale.scale, counts->skipped_steps);
        return LM_OK;
    }
    lm_path fault =
        lm_path_of("update %" PRId64 ": the loss is %g and the gradient norm %g%s", update->update_step, update->loss,
                   update->gradnorm, bad ? lm_path_of(" (first not finite in %s)", bad->name).text : "");
    if (run->parallel.stepped_units > 0)
        return lm_fail(err,
                       "%s, and --per_layer has already changed the layers after it, so nothing is saved; resume "
                       "without per-layer updates to skip it, or lower the rate",
                       fault.text);
    if (++counts->consecutive_bad_steps < run->options.max_bad_updates) {
        lm_log("%s, so it is skipped (%" PRId64 " in a row, %" PRId64 " so far)", fault.text,
               counts->consecutive_bad_steps, counts->skipped_steps);
        return LM_OK;
    }
    return lm_fail(err,
                   "%s; with %" PRId64 " such in a row (--max_bad_updates), the run has diverged; lower the rate%s%s",
                   fault.text, counts->consecutive_bad_steps,
                   run->model.storage.per_layer || run->model.bases ? "" : " or set --grad_clipping",
                   run->loss_scale.scale > 0 ? ", or use --dtype bfloat16, whose range is wider" : "");
}
