"""What both papers' evaluations share: estimates, tables, the report page and study sheets."""
