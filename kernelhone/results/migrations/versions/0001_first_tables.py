"""Create the first tables."""

from typing import Any

from alembic import op
from sqlalchemy import Boolean, Column, Float, ForeignKey, Integer, Text

revision = "1"
down_revision = None


def _required(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _usage() -> list[Column[Any]]:
    return [
        *_required(Integer, "input_tokens cached_tokens output_tokens"),
        Column("cost_usd", Float),
        *_required(Boolean, "estimated"),
    ]


def upgrade() -> None:
    op.create_table(
        "tasks",
        Column("version", Text, primary_key=True),
        *_required(Text, "name path sizes operations"),
        Column("roofline", Text),
        *_required(Text, "source imported"),
    )
    op.create_table(
        "batches",
        Column("id", Integer, primary_key=True),
        *_required(Text, "name key language model"),
        *_required(Integer, "samples"),
        *_required(Text, "status"),
        *_required(Float, "seconds started updated"),
        *_required(Text, "host"),
        *_required(Integer, "pid"),
        *_required(Text, "reason settings"),
    )
    op.create_table(
        "entries",
        Column("id", Integer, primary_key=True),
        Column("batch_id", Integer, ForeignKey("batches.id"), nullable=False),
        *_required(Integer, "position"),
        *_required(Text, "task"),
        Column("level", Integer),
        Column("category", Text),
        *_required(Text, "state"),
        *_required(Float, "seconds"),
        *_required(Text, "path sizes files reason"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "runs",
        Column("id", Integer, primary_key=True),
        *_required(Text, "task"),
        Column("task_version", Text, ForeignKey("tasks.version"), nullable=False),
        Column("batch_id", Integer, ForeignKey("batches.id")),
        Column("entry_id", Integer, ForeignKey("entries.id")),
        *_required(Text, "key language precision device target model strategy"),
        *_required(Integer, "sample seed"),
        *_required(Text, "status"),
        *_required(Integer, "attempts"),
        Column("best_id", Integer),
        *_usage(),
        *_required(Float, "started updated"),
        *_required(Text, "host"),
        *_required(Integer, "pid"),
        *_required(Text, "reason"),
        Column("file", Text),
        Column("prompts_hash", Text),
        *_required(Text, "served settings machine"),
    )
    op.create_table(
        "attempts",
        Column("id", Integer, primary_key=True),
        Column("run_id", Integer, ForeignKey("runs.id"), nullable=False),
        *_required(Integer, "round slot"),
        *_required(Text, "author"),
        Column("template", Text),
        Column("parent_id", Integer, ForeignKey("attempts.id")),
        *_required(Text, "parents"),
        Column("duplicate_of", Integer, ForeignKey("attempts.id")),
        Column("verdict", Text),
        Column("speedup", Float),
        Column("compile_speedup", Float),
        *(Column(name, Boolean) for name in ("kernelbench", "led")),
        *_required(Float, "score created"),
        Column("judged_in", Integer),
        *(Column(name, Text) for name in ("followed", "advice", "evaluation", "profile")),
        *_required(Text, "source"),
    )
    op.create_table("system_prompts", Column("hash", Text, primary_key=True), *_required(Text, "text"))
    op.create_table(
        "exchanges",
        Column("id", Integer, primary_key=True),
        Column("run_id", Integer, ForeignKey("runs.id"), nullable=False),
        Column("attempt_id", Integer, ForeignKey("attempts.id")),
        *_required(Integer, "round"),
        *_required(Text, "role model"),
        Column("ending", Text),
        *_usage(),
        *_required(Float, "seconds"),
        *_required(Boolean, "replayed"),
        Column("system_hash", Text, ForeignKey("system_prompts.hash"), nullable=False),
        *_required(Text, "prompt reply"),
    )
    op.create_index("runs_by_task", "runs", ["task"])
    op.create_index("runs_by_version", "runs", ["task_version"])
    op.create_index("runs_by_key", "runs", ["key"])
    op.create_index("runs_by_batch", "runs", ["batch_id"])
    op.create_index("runs_by_entry", "runs", ["entry_id"])
    op.create_index("entries_by_batch", "entries", ["batch_id"])
    op.create_index("attempts_by_run", "attempts", ["run_id", "round"])
    op.create_index("attempts_by_lead", "attempts", ["run_id", "led", "round", "speedup"])
    op.create_index("attempts_by_kernelbench", "attempts", ["run_id", "kernelbench"])
    op.create_index("attempts_by_author", "attempts", ["author"])
    op.create_index("exchanges_by_run", "exchanges", ["run_id"])
