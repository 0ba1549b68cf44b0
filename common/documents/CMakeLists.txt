lm_library(lm_documents LINK lm_text ZLIB::ZLIB PkgConfig::ZSTD)

if(LMSUITE_USE_ISAL AND ISAL_FOUND)
  target_link_libraries(lm_documents PUBLIC PkgConfig::ISAL)
  target_compile_definitions(lm_documents PRIVATE LM_HAVE_ISAL)
endif()
