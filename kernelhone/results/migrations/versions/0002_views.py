"""Add views for people who write SQL."""

from alembic import op

revision = "2"
down_revision = "1"

_CONTEST = "runs.task, runs.task_version, runs.precision, runs.device, runs.target"
_SPEEDS = """attempts.speedup, attempts.compile_speedup,
        CASE WHEN attempts.speedup IS NULL THEN nullif(attempts.score, 0) END AS estimate"""

_VIEWS = {
    "attempt_results": f"""
        SELECT attempts.id AS attempt, runs.id AS run, runs.batch_id AS batch,
        {_CONTEST}, runs.language, runs.model,
        attempts.round, attempts.author, attempts.template, attempts.parent_id AS parent, attempts.verdict,
        {_SPEEDS},
        attempts.id IS runs.best_id AS best, json_extract(attempts.evaluation, '$.reason') AS reason,
        datetime(attempts.created, 'unixepoch') AS created
        FROM attempts JOIN runs ON runs.id = attempts.run_id""",
    "run_results": f"""
        SELECT runs.id AS run, runs.batch_id AS batch, {_CONTEST},
        runs.language, runs.model, runs.strategy, runs.status, runs.attempts, runs.best_id AS attempt,
        {_SPEEDS},
        runs.input_tokens, runs.output_tokens, runs.cost_usd, datetime(runs.started, 'unixepoch') AS started
        FROM runs LEFT JOIN attempts ON attempts.id = runs.best_id""",
    "best_kernels": """
        SELECT task, task_version, precision, device, target, run, attempt, language, model,
        ranked.speedup, ranked.compile_speedup, estimate, attempts.source
        FROM (
            SELECT *, row_number() OVER (
                PARTITION BY task, task_version, precision, device, target
                ORDER BY speedup DESC, estimate DESC, run
            ) AS place
            FROM run_results WHERE attempt IS NOT NULL
        ) AS ranked JOIN attempts ON attempts.id = attempt
        WHERE place = 1""",
    "model_spending": """
        SELECT model, role, count(*) AS calls, sum(ending IS NULL) AS failed,
        sum(input_tokens) AS input_tokens, sum(cached_tokens) AS cached_tokens,
        sum(output_tokens) AS output_tokens,
        CASE WHEN count(cost_usd) = count(*) THEN total(cost_usd) END AS cost_usd
        FROM exchanges GROUP BY model, role""",
}


def upgrade() -> None:
    for name, query in _VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")
