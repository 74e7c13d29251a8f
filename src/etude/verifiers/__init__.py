"""The rules that decide whether a completion is right. None of them runs model text in this process."""
