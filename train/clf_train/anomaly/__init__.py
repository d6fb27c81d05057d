"""Anomaly detection with a memory bank of normal images."""
