lm_stage(shard LINK lm_foreign)
