"""A task owns its data, prompt, grader and metrics."""

from morph_trl.tasks.base import Task
from morph_trl.tasks.registry import get_task

__all__ = ["Task", "get_task"]
