lm_stage(train LINK lm_foreign lm_generation lm_self_test Threads::Threads PkgConfig::YAML PkgConfig::PCRE2
         FOLDERS planning run options records checkpoint parallel peft inspection optimizers optimizers/parts step sharding)

# lm-train looks for its recipes in share/ beside its bin/, in the build folder as in an install.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/lmsuite)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${PROJECT_BINARY_DIR}/share/lmsuite/configs SYMBOLIC)
