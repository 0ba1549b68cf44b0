lm_library(lm_model LINK lm_data lm_runtime FOLDERS config)
