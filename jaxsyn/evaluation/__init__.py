"""Scoring, statistical comparison of systems, and judge calibration."""
