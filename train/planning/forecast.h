/* lm-train --plan forecasts a run's memory, communication and checkpoint size, without its data or its device. */
#pragma once

#include "train/options/options.h"

/* The call is collective, and rank 0 prints the forecast, as a table or as JSON. */
LM_CHECKED lm_status lm_forecast_print(lm_train_options *options, const lm_comm *comm, lm_error *err);
