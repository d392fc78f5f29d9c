"""Scores, statistics, plots and videos."""
