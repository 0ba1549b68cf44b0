lm_library(lm_foreign LINK lm_data lm_documents)
