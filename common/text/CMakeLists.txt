lm_library(lm_text FOLDERS unicode patterns normalizers pre_tokenizers models
           LINK lm_formats PkgConfig::UTF8PROC PkgConfig::PCRE2 Threads::Threads)
