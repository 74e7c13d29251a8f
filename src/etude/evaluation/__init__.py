"""`etude eval`: `resolving` works out the settings, `running` opens the folder, and `evaluator` makes the attempts."""
