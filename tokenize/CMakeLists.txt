lm_stage(tokenize LINK lm_text Threads::Threads ZLIB::ZLIB PkgConfig::ZSTD FOLDERS commands)

if(LMSUITE_USE_ISAL AND ISAL_FOUND)
  target_link_libraries(lm_tokenize PUBLIC PkgConfig::ISAL)
  target_compile_definitions(lm_tokenize PRIVATE LM_HAVE_ISAL)
endif()
