lm_stage(tokenize LINK lm_documents Threads::Threads FOLDERS commands)
