"""The paper's study, and all that its notebooks use. Each name is imported on first use."""

from morl_lib.engine.lazy import front_door

NAMES_BY_MODULE = {
    "data": "as_table",
    "engine.settings": "check_choice check_flag",
    "runs.intervals": "Estimate ratio t_interval",
    "runs.rows": "cross split",
    "runs.show.figures": "COLOURS MARKERS panels styled",
    "runs.show.text": "Table quote",
    "study.evaluation": "evaluate",
    "study.explorer": "Explorer",
    "study.findings": "WEAKEST Comparison",
    "study.notebook": "PUBLISHED LivePlot check_parameters open_study published_folder",
    "study.paper": "RULES claims",
    "study.pool": "Pool load_pool save_verdicts",
    "study.project": "find_project",
    "study.stand_in": "StandIn",
    "study.study": "Study",
    "study.checks": "show_table3 show_table4",
    "study.report": "pairwise_name save_figure write_report write_tables",
    "study.summary": "scored_prompts",
    "study.tables": "main_tables scale show_table1 show_table2",
}
HOMES = {
    name: f"{module}:{name}" for module, names in NAMES_BY_MODULE.items() for name in names.split()
}
HOMES |= {module: f"study.{module}" for module in ("confirmation", "plots")}
__getattr__, __dir__, __all__ = front_door(__name__, HOMES)
