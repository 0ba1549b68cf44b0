/* A forecast, for a script and for a reader. */
#pragma once

#include "train/planning/forecast.h"

json_t *lm_forecast_json(const lm_forecast *forecast);
void lm_forecast_print_table(const lm_forecast *forecast);
