lm_stage(eval FOLDERS scoring choices compare compare/plot LINK lm_generation lm_self_test lm_foreign PkgConfig::UTF8PROC)
