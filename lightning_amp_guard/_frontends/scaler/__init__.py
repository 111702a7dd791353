"""`GuardedScaler`, for a loop that hands over no function to run again.

`interception.py` sees the loop's calls, `tape.py` records and plays them, and `steps.py` sends them to the guard as a
step. They import `loop/` and the lower layers, and not Lightning.
"""
