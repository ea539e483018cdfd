"""The process that holds one task and gives verdicts. It never runs a candidate."""
