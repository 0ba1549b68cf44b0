# The module that common/formats/table.c loads for a Parquet or Arrow file.

add_library(lmsuite-arrow MODULE module.cpp)
set_target_properties(lmsuite-arrow PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
                      CXX_VISIBILITY_PRESET hidden CXX_EXTENSIONS OFF)
target_link_libraries(lmsuite-arrow PRIVATE lm_arrow)
target_link_options(lmsuite-arrow PRIVATE LINKER:-z,now)
if(LMSUITE_USE_ISAL AND ISAL_FOUND)
  target_link_libraries(lmsuite-arrow PRIVATE PkgConfig::ISAL)
  target_compile_definitions(lmsuite-arrow PRIVATE LM_HAVE_ISAL)
endif()
install(TARGETS lmsuite-arrow DESTINATION lib)

# The folder's flags are the C compiler's.
get_target_property(options lmsuite-arrow COMPILE_OPTIONS)
list(REMOVE_ITEM options -Wstrict-prototypes -Wmissing-prototypes)
set_target_properties(lmsuite-arrow PROPERTIES COMPILE_OPTIONS "${options};-O2")

# ASan looks for the C++ runtime only as a program starts, and without it aborts at the module's first exception.
if(LMSUITE_SANITIZE)
  target_link_options(lm_formats INTERFACE LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
endif()

# A wheel lies in a checkout or a Python environment, which an install must outlive, so its two libraries go along.
if(LMSUITE_ARROW_WHEEL)
  set_target_properties(lmsuite-arrow PROPERTIES INSTALL_RPATH "$ORIGIN/lmsuite-arrow" INSTALL_RPATH_USE_LINK_PATH OFF)
  foreach(library ${LMSUITE_ARROW_LIBRARIES})
    get_filename_component(name ${library} NAME)
    get_filename_component(real ${library} REALPATH)
    install(FILES ${real} DESTINATION lib/lmsuite-arrow RENAME ${name})
  endforeach()
  get_filename_component(packages ${LMSUITE_ARROW_WHEEL} DIRECTORY)
  file(GLOB notices ${packages}/pyarrow-*.dist-info/[LN]*.txt ${packages}/pyarrow-*.dist-info/licenses/*.txt)
  install(FILES ${notices} DESTINATION share/doc/lmsuite/arrow)
endif()
