lm_stage(train LINK lm_model FOLDERS layers optimizers optimizers/parts parallel self_test)
