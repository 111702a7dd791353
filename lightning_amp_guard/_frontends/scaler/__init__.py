"""`GuardedScaler`, for a loop that hands over no function to run again.

`interception.py` sees the loop's calls, `recorder.py` picks those of a micro-batch, `tape.py` keeps and plays them, and
`steps.py` sends the tapes to the guard as a step. `gradients.py` and `settings.py` watch what the loop changes between
its calls, and `leaks.py` what a module hands it on the side.
They import `loop/` and the lower layers, and not Lightning.
"""
