"""The paper's study, and all that its notebooks use. Each name is imported on first use."""

from morl_lib.engine.lazy import front_door

NAMES_BY_MODULE = {
    "data": "as_table",
    "engine.settings": "check_choice check_flag",
    "runs.earned": "EARNED",
    "runs.intervals": "Estimate ratio t_interval",
    "runs.rows": "cross split",
    "runs.show.figures": "COLOURS MARKERS UNIT panel_grid panels styled",
    "runs.show.text": "Table quote",
    "runs.task": "fields_of",
    "study.evaluation": "evaluate",
    "study.explorer": "Explorer",
    "study.findings": "WEAKEST Comparison Finding compare_rows values_of",
    "study.notebook": "LivePlot check_parameters open_study published_folder",
    "study.paper": "PAPER_OUTPUTS PAPER_TABLE RULES claims follows_paper",
    "study.pool": "Pool load_pool save_verdicts",
    "study.project": "PUBLISHED find_project",
    "study.report": "write_report",
    "study.report_part": "ReportPart",
    "study.stand_in": "StandIn",
    "study.study": "Study",
    "study.tables": "format_estimates format_splits format_table1 marks scale",
}
HOMES = {
    name: f"{module}:{name}" for module, names in NAMES_BY_MODULE.items() for name in names.split()
}
HOMES |= {module: f"study.{module}" for module in ("confirmation", "plots")}
__getattr__, __dir__, __all__ = front_door(__name__, HOMES)
