add_executable(lm-wandb main.c)
target_link_libraries(lm-wandb PRIVATE lm_base)
set_property(GLOBAL APPEND PROPERTY LMSUITE_PROGRAMS lm-wandb)
install(TARGETS lm-wandb DESTINATION bin)

# lm-wandb looks for its Python in share/ beside its bin/, in the build folder as in an install.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/share/lmsuite/upload SYMBOLIC)
install(FILES lm_wandb.py run_record.py DESTINATION share/lmsuite/upload)
