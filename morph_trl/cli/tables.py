"""Tables of metrics, for the terminal."""

import sys

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from morph_trl.evaluation.baselines import baseline_lines
from morph_trl.evaluation.results import ablation_rows, table_cell, table_title
from morph_trl.utils.logging import printable, with_interval
from morph_trl.utils.types import JsonDict, Row

Column = tuple[str, list[str]]  # a heading and its cells
_TABLE_ROWS = 12


def show_evaluation(result: JsonDict) -> None:
    """Print the metrics with their intervals. With a baseline, also print its metrics and the paired differences."""
    baseline = result.get("baseline")
    rows = []
    for name, entry in result["metrics"].items():
        cells = [with_interval(entry)]
        if baseline:
            before, difference = baseline["metrics"].get(name), result["difference"].get(name)
            cells = [with_interval(before) if before else "", *cells]
            cells.append(with_interval(difference, "+") if difference else "")
        rows.append([name, *cells])
    if baseline:
        print(f"first:  {baseline['model']} ({_counts(baseline)})\nsecond: {result['model']} ({_counts(result)})")
    else:
        print(_counts(result))
    print_table(["metric", *(["first", "second", "difference"] if baseline else ["value (95% interval)"])], rows)
    for name, signature in result["settings"].get("signatures", {}).items():
        print(f"{name} signature: {signature}")
    if baseline:
        print(f"Ranges are 95% intervals.\n{result['conclusion']}")
    if "margin_rose" in result:
        print(f"The margin rose on {with_interval(result['margin_rose'])} of the pairs, where chance is 0.5.")
    if "win_rate" in result:
        from morph_trl.evaluation.win_rate import win_rate_line

        print(win_rate_line(result["win_rate"]))
    for line in baseline_lines(result.get("simple_baselines", {})):
        print(printable(line))
    if "drift" in result:
        from morph_trl.evaluation.drift import drift_lines

        print(*drift_lines(result["drift"]), sep="\n")
    for name, table in result.get("tables", {}).items():
        _show_table(name, table)
    for side in (baseline, result):
        if latents := side and side.get("latents"):
            rows = [[name, with_interval(e), with_interval(e["difference"], "+")] for name, e in ablation_rows(latents)]
            print(f"\nThe latents of {side['model']}" if baseline else "")
            print_table(["latents", latents["metric"], "difference"], rows)
            print(latents["verdict"])


def _show_table(name: str, rows: list[Row]) -> None:
    if rows:
        cut = f" (the first {_TABLE_ROWS} of {len(rows):,}; --json has all)" if len(rows) > _TABLE_ROWS else ""
        print(f"\n{table_title(name)}{cut}")
        print_table(
            list(rows[0]), [[printable(table_cell(cell)) for cell in row.values()] for row in rows[:_TABLE_ROWS]]
        )


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(box=None)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    _console().print(table)


def print_columns(labels: list[Column], columns: list[Column]) -> None:
    """One table if it fits. On a narrow terminal several, which each begin with the `labels`."""
    tables: list[list[Column]] = []
    for column in columns:
        if not tables or sum(map(_width, [*tables[-1], column])) > _console().width:
            tables.append([*labels])
        tables[-1].append(column)
    for table in tables:
        headings, cells = zip(*table, strict=True)
        print_table(list(headings), [list(row) for row in zip(*cells, strict=True)])
        print()


def _width(column: Column) -> int:
    return max(map(cell_len, [column[0], *column[1]])) + 2  # with its padding


def _console() -> Console:
    width = None if sys.stdout.isatty() else 100_000  # a pipe has no width to fit
    return Console(markup=False, emoji=False, highlight=False, width=width)


def _counts(result: JsonDict) -> str:
    counts = f"{result['n']:,} rows on {result['prompts']:,} prompts, {result['unjudged']:,} not judged"
    if "sources_cut" in result:
        counts += f", {result['sources_cut']:,} sources cut at {result['settings']['max_source_tokens']} tokens"
    if "labelled" in result:
        counts += (
            f"; the verifier scored {result['labelled']:,} labelled answers to {result['labelled_prompts']:,} prompts"
        )
    return counts
