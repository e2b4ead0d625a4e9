"""A report as a web page, and as a trace for Perfetto or XProf."""
