lm_library(lm_formats LINK lm_base lm_hdf5 PkgConfig::XXHASH ZLIB::ZLIB)
target_link_libraries(lm_formats PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(TARGET lm_arrow)
  add_subdirectory(arrow)
endif()
