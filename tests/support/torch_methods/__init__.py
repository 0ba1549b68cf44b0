"""Every optimizer and layer form in PyTorch, from their definitions. It shares only the random draws with lm-train."""
