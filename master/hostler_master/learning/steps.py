"""Decides when waiting lessons are published. No I/O.

A step may change the tools that a question gets, and so spoil the prompt cache of a conversation.
"""

from hostler_master.store.learning import Subject

SOON_SECONDS = 5
SOON_GROWTH = 0.25  # while little is known, a step is worth more than a cache
SOON_LESSONS = 2000


def with_lessons(subject: Subject, count: int, now: float, longest_wait: float) -> Subject:
    waiting = subject.waiting + count
    is_soon = waiting >= min(subject.lessons * SOON_GROWTH, SOON_LESSONS)
    due_at = now + (min(SOON_SECONDS, longest_wait) if is_soon else longest_wait)
    return subject._replace(waiting=waiting, due_at=min(due_at, subject.due_at or due_at))


def is_due(subject: Subject, now: float) -> bool:
    return subject.due_at is not None and subject.due_at <= now


def published(subject: Subject, revision: int, now: float) -> Subject:
    return Subject(subject.name, revision, now, subject.lessons + subject.waiting)
