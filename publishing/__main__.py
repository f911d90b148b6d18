from contextlib import redirect_stdout

from megatrain.bench.report.report import write_report
from publishing.pages import PAGES, with_current_tables
from publishing.records import PUBLISHED

with redirect_stdout(None):  # it prints every comparison
    write_report(PUBLISHED)
for page in PAGES:
    page.write_text(with_current_tables(page))
