"""Stored pickles name `tritensor._ops.pickling.restore`, so it must stay importable."""

from tritensor._tensor import restore

__all__ = ["restore"]
