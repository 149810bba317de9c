"""Quantile loss, coverage and time on the field suite, beside the models that users would pick.

    python -m benchmarks.field --data FOLDER --tasks development --models Chronos-2 KOSS

Ratios are to Chronos-2 if it is among the models, or else to the first of them.
"""

from benchmarks.field.contestants import CONTESTANTS
from benchmarks.field.report import report
from benchmarks.field.running import run
from benchmarks.field.tasks import field_folder, read_tasks
from benchmarks.models import parse_model
from benchmarks.results import options_parser


def main() -> None:
    parser = options_parser(__doc__, "field")
    parser.add_argument("--models", nargs="+", default=list(CONTESTANTS), help=parse_model.__doc__)
    parser.add_argument("--tasks", nargs="+", help="names from tasks.csv, `development` or `test`")
    parser.add_argument("--damage", default="clean", choices=["clean", "spikes"])
    options = parser.parse_args()
    options.data = field_folder(options.data)
    if not (options.data / "tasks.csv").exists():
        parser.error(f"{options.data} has no tasks.csv; set --data")
    tasks = read_tasks(options.data)
    known = {*tasks, *(task.role for task in tasks.values())}
    asked = set(options.tasks or known)
    if unknown := asked - known:
        parser.error(f"no task or role is named {sorted(unknown)}; choose from {sorted(known)}")
    if unknown := {parse_model(model)[0] for model in options.models} - set(CONTESTANTS):
        parser.error(f"no model is named {sorted(unknown)}; choose from {list(CONTESTANTS)}")
    rows = run(options, {name: task for name, task in tasks.items() if {name, task.role} & asked})
    report(rows, "Chronos-2" if "Chronos-2" in options.models else options.models[0])


if __name__ == "__main__":
    main()
