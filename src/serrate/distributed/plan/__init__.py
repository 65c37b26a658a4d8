"""The sharding plan: which ranks hold which part of each table, and what that costs them."""

from serrate.distributed.plan.sharding_plan import Plan

__all__ = ["Plan"]
