lm_library(lm_text LINK lm_formats PkgConfig::UTF8PROC PkgConfig::PCRE2)
