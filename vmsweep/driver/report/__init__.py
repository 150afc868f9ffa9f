"""Turn Inspect logs into the report's figures, its HTML page and the export.

Start at write_report.py, which runs the steps in order. read_logs.py reads the logs into cells and episodes, and
analysis.py computes their figures with judge_agreement.py and suspect_rows.py. tables.py formats the figures as text,
provenance.py adds the notices and sources, and page/ renders report.html. board/ adds the message board's figures.
export.py writes a row for each episode. docs/reference/report-fields.md describes the fields of the JSON and export.
"""
