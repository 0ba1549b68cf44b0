lm_stage(sweep LINK lm_formats)
