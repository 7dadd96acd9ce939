"""One module for each section of the report. A section that does not apply has no blocks."""
