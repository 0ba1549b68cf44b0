lm_stage(eval LINK lm_model lm_documents)
