"""The benchmark: forecasts for every system, and the report."""
