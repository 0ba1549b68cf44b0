lm_library(lm_model LINK lm_data lm_runtime FOLDERS loading config linear core)
