"""The rows of one or two plans as tables: the details first, the summaries side by side last."""

from collections.abc import Sequence

from lab import output
from lab.commands.plan.rows import Row

_SUMMARY = {
    "plan": "plan",
    "cores": "cores",
    "busy_cores": "busy",
    "query_block": "block rows",
    "key_block": "block keys",
    "blocks": "blocks",
    "most_blocks": "most on a core",
    "imbalance": "imbalance",
    "merges": "merges",
}
_HEADERS = {
    "first": "the first header (sections, block sizes)",
    "flagged": "the later header (sections, flash-decode flag, block sizes)",
    "counted": "the latest header (sections, flash-decode flag, block sizes, cores)",
}


def show(rows: Sequence[Row], every_item: bool) -> None:
    summaries = [row for row in rows if row["kind"] == "summary"]
    for summary in summaries:
        cores, merges = (
            [row for row in rows if (row["plan"], row["kind"]) == (summary["plan"], kind)]
            for kind in ("core", "merge")
        )
        if summary["plan"] == "ours":
            _ours(summary, cores, merges, every_item)
        else:
            _ascend(summary, cores, merges)
    output.print_rows(summaries, _SUMMARY)
    note = "Imbalance is the busiest core's blocks over the mean of all cores: a count, not a time."
    if summaries[-1]["plan"] == "ascend":
        known = summaries[-1]["blocks"] is not None
        note += "\nAscend's blocks are " + (
            "estimated from its ranges and the case's lengths and masks."
            if known
            else "not counted: give the case, or its flags, for that."
        )
    output.say(f"\n{note}")


def _ours(summary: Row, cores: list[Row], merges: list[Row], every_item: bool) -> None:
    output.say(
        f"Our plan. A tile is {summary['tile_tokens']} tokens of {summary['tile_heads']} query "
        "head(s), named by its (sequence, head, token).\n"
        "An item is a tile and its key blocks [first, stop); * marks a partial result."
    )
    lines = []
    for core in cores:
        items = list(map(_item, core["items"]))
        shown = {"in order": " ".join(items)} if every_item else {"from": items[0], "to": items[-1]}
        lines.append({"core": core["core"], "items": len(items), "blocks": core["blocks"], **shown})
    _table(lines)
    if merges:
        output.say("Our merges:")
        _table([{"tile": _tile(m), "parts": m["parts"], "from cores": m["cores"]} for m in merges])


def _ascend(summary: Row, cores: list[Row], merges: list[Row]) -> None:
    flag, heads = summary["flash_decode"], "query" if summary["by_query_head"] else "key"
    output.say(
        f"Ascend's plan, read with {_HEADERS[summary['header']]}: {summary['sections']} section(s)"
        f"{'' if flag is None else f', flash decode {"on" if flag else "off"}'}.\n"
        f"A position is (bn2, m, s2), where bn2 counts {heads} heads; a cube core stops before "
        "its end."
    )
    _table(
        [
            {"section": core["section"], "cube core": core["core"]}
            | {key: str(tuple(core[key].values())) for key in ("start", "end")}
            | {"first workspace": core["first_workspace"], "blocks": core["blocks"]}
            for core in cores
        ]
    )
    if merges:
        output.say("Ascend's merges, each shared among vector cores by rows:")
        keys = ("bn2", "m", "workspace", "workspaces", "first_row", "rows")
        columns = {"section": "section", "core": "vector core"}
        _table(merges, columns | {key: key.replace("_", " ") for key in keys})


def _table(rows: list[Row], columns: output.Columns = None) -> None:
    output.say(f"\n{output.text_table(rows, columns) if rows else 'Every core is idle.'}\n")


def _tile(row: Row) -> str:
    return f"({row['sequence']}, {row['head']}, {row['token']})"


def _item(item: Row) -> str:
    return f"{_tile(item)}[{item['first_block']}, {item['stop_block']}){'*' * item['partial']}"
