"""The parts that the detectors share."""
