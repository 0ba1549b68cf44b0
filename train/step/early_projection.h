/* --project_early: gives the model the method's bases, so that backward can project a gradient without forming it. */
#pragma once

#include "train/step/optimizer.h"

/* After lm_optimizer_declare, for dense layers and a method that `projects_only`. */
void lm_early_projection_plan(const lm_optimizer *optimizer);

/* Collective. After the bases have changed, on their owners. It does nothing unless that was planned. */
void lm_early_projection_publish(const lm_optimizer *optimizer);
