"""What is asked and how it is checked: rows, prompts and verifiers."""
