from lightning_amp_guard.callbacks.reporting import IncidentReporter


class NonFiniteDetector(IncidentReporter):
    pass
