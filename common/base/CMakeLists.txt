lm_library(lm_base LINK PkgConfig::JANSSON Iconv::Iconv m)
target_compile_definitions(lm_base PRIVATE LM_VERSION="${PROJECT_VERSION}")
