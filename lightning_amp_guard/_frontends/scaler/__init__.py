"""`GuardedScaler`, for a loop that hands over no function to run again.

`interception.py` sees the loop's calls, `recorder.py` picks those of a micro-batch, and `tape.py` keeps each as an
`entry.py`. `steps.py` tells the guard of the real run, `player.py` plays the tapes for replays and the redo, and
`redone.py` hands the new results to the loop. `gradients.py`, `settings.py` and `writes.py` watch what the loop changes
between its calls, and `leaks.py` what a module hands it on the side.
They import `loop/` and the lower layers, and not Lightning.
"""
