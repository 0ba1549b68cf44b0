lm_stage(eval FOLDERS scoring choices LINK lm_generation lm_documents)
