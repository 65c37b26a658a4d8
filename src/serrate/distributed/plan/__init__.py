"""The sharding plan: which ranks hold which part of each table, and what that costs them."""
