lm_stage(eval LINK lm_generation lm_documents)
