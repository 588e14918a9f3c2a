"""`flashlab grade`: from what was handed in to scores. docs/architecture.md has the route."""
