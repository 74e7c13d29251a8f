"""What is asked and how it is rewarded: rows and prompts, judged by the rules in `verifiers`."""
