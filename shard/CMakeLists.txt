lm_stage(shard LINK lm_data lm_text)
