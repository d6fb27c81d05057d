"""Thresholds that meet a precision or recall target, with a confidence bound."""
