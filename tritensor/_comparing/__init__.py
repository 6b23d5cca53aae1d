"""Saying whether and how arrays and states differ."""
