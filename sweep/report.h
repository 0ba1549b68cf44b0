/* This module has lm-eval compare turn a complete study into its table and figures. */
#pragma once

#include "sweep/runs.h"

/* This prints the table, and writes table.tex, curves.csv and figures/ in the study's folder of results. */
LM_CHECKED lm_status lm_report_write(const lm_run_list *runs, lm_error *err);
