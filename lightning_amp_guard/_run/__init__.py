"""What one run knows and decides: its options, plan, loss scale and incidents, and the policy for a finding.

Nothing here runs the user's code. It may import `_report`, `_distributed` and all below them.
"""
