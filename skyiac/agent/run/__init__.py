"""The processes that run one script: the runner, its shell, its storage helper and the evidence for skipping setup."""
