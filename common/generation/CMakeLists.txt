lm_library(lm_generation LINK lm_model lm_text)
