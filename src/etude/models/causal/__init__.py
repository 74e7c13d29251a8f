"""transformers' causal language models, with prompts computed once."""
