"""Reports that compare runs: rankings, tables and figures on one HTML page."""
